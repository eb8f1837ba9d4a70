"""The nightly units. No service manager runs here, so `systemctl` is a script that logs calls."""

import os
import re
import shlex
import shutil
import subprocess
from datetime import date, timedelta
from pathlib import Path

import pytest

from langcbm.cli import exits

UNITS = Path(__file__).parents[3] / "serving/systemd"


def read_setting(unit_name, key):
    return re.findall(rf"(?m)^{key}=(.*)", (UNITS / unit_name).read_text())


def get_day(age_days):
    return str(date.today() - timedelta(age_days))


def test_score_unit_restarts_except_on_permanent_exit_codes():
    (codes,) = read_setting("langcbm-score@.service", "RestartPreventExitStatus")
    assert set(map(int, codes.split())) == {
        exits.EXIT_TOO_MANY_FAILURES,
        exits.EXIT_USER_ERROR,
        exits.EXIT_TOO_MANY_OOD,
        exits.EXIT_RETRYABLE_FAILURES,
    }
    assert read_setting("langcbm-score@.service", "UMask") == ["0077"]


def test_nightly_script_starts_missed_interrupted_and_changed_days(job, tmp_path):
    images, results = tmp_path / "srv/langcbm/images", tmp_path / "srv/langcbm/results"
    (command,) = read_setting("langcbm-score@.service", "ExecStart")
    command = command.replace("/srv/", f"{tmp_path}/srv/").replace("${MODEL}", str(job.model))

    def run_unit(day):
        arguments = shlex.split(command.replace("%i", day).removesuffix("$OPTIONS"))
        return job.score(*arguments[3:], source=arguments[2])

    def add_image(age_days):
        job.image_directory = images / get_day(age_days)
        images.mkdir(parents=True, exist_ok=True)
        job.add_images(1)

    def list_started_days():
        log, systemctl = tmp_path / "log", tmp_path / "systemctl"
        log.write_text("")
        systemctl.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexit 1\n')
        systemctl.chmod(0o700)
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CATCH_UP_DAYS": "31"}
        script = ["sh", UNITS / "langcbm-nightly.sh", images, results]
        subprocess.run(script, env=os.environ | environment, check=True)
        return re.findall(r"start --wait langcbm-score@(.*)\.service", log.read_text())

    today, missed, late, complete, expired, interrupted = 0, 3, 4, 5, 40, 50
    for age_days in (today, missed, late, complete, expired, interrupted):
        add_image(age_days)
    assert run_unit(get_day(late)) == run_unit(get_day(complete)) == 0
    (results / f".{get_day(interrupted)}.csv.job").mkdir()
    add_image(late)

    days = list_started_days()

    assert days == list(map(get_day, (1, missed, late, interrupted)))
    assert list(map(run_unit, days)) == [0, 0, 0, 0]
    assert list_started_days() == [get_day(1)]
    assert job.server.described_count == 5


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("time_zone", ["Europe/London", "Europe/Berlin", "Europe/Helsinki"])
def test_timer_elapses_on_daylight_saving_night(time_zone):
    calendars = read_setting("langcbm-nightly.timer", "OnCalendar")
    command = ["systemd-analyze", "calendar", "--base-time=2030-03-30 12:00", *calendars]
    output = subprocess.check_output(command, env=os.environ | {"TZ": time_zone}, text=True)
    assert "Next elapse: Sun 2030-03-31" in output
