#!/bin/sh
# Usage: CATCH_UP_DAYS=N langcbm-nightly.sh IMAGES_DIRECTORY RESULTS_DIRECTORY
# Starts langcbm-score@DAY for each day that needs it: one at a time, since each loads a model.
set -eu
images_directory=$1 results_directory=$2 today=$(date +%F)

needs_scoring() {
    day=$1 age_days=$2 record=$results_directory/$1.csv.run.json
    if [ -e "$record" ]; then
        # The record's mtime is the time at which its job last listed the inputs.
        [ -d "$images_directory/$day" ] &&
            [ -n "$(find -L "$images_directory/$day" -mindepth 1 -cnewer "$record" -print -quit)" ]
    else
        # Yesterday always gets a job, which distinguishes no images from an unmounted share.
        [ "$age_days" -eq 1 ] || [ -d "$images_directory/$day" ]
    fi
}

list_days() {
    for age_days in $(seq "$CATCH_UP_DAYS"); do
        # In UTC every day has 24 hours.
        day=$(date --utc --date="$today $age_days days ago" +%F)
        if needs_scoring "$day" "$age_days"; then echo "$day"; fi
    done
    # Unfinished jobs, of any age.
    for job in "$results_directory"/.????-??-??.csv.job; do
        if [ -d "$job" ]; then basename "$job" .csv.job | cut -c 2-; fi
    done
}

for day in $(list_days | sort --reverse --unique); do
    # Clears the start limit of a unit that has used up its retries. An unloaded unit has none.
    systemctl reset-failed "langcbm-score@$day.service" 2>/dev/null || true
    # A day that fails is listed by `systemctl --failed`, and must not block the others.
    systemctl start --wait "langcbm-score@$day.service" || true
done
