"""Scores the inputs that lack a current result, and then those that arrived or changed since."""

import sys
import time
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from langcbm.deploy.batch.isolation import partition_for_isolation, predict_isolated, report_failure
from langcbm.deploy.batch.job import ClusterUnavailableError, Job
from langcbm.deploy.batch.journal import Journal
from langcbm.deploy.batch.listing import (
    MountMonitor,
    find_missing_rows,
    iter_names_with_ids,
    list_job_inputs,
)
from langcbm.deploy.batch.previous_results import FinishedResults
from langcbm.deploy.batch.workspace import JobWorkspace
from langcbm.errors import LangCBMError, UnavailableError, format_list, require_extra
from langcbm.prediction import Prediction
from langcbm.scoring.model import Model
from langcbm.scoring.results import escape_path
from langcbm.vlm.settings import InferenceConfig

MAX_PASSES = 4
"""A run ends after this many passes over the inputs, even if files keep arriving."""
WRITE_DEBOUNCE_SECONDS = 2.0
"""An unreadable file that was modified this recently may be half written, so the job waits."""

UNSTABLE_FILE_PREDICTION = Prediction(
    "failed", "the file was still being written when the job ended"
)


class InputMonitor:
    """Lists a job's inputs, and detects changes by file metadata, without reading the files.

    Attributes:
        inputs: The latest listing.
        changed_names: Those that are new or modified since the listing before it, and have no
            valid row in `previous_results`.
        listed_at: The Unix time of the last listing whose files were all scored.
        unstable_names: The inputs that were still changing when the job ended.
    """

    def __init__(self, job: Job, previous_results: FinishedResults | None = None) -> None:
        self._job, self.previous_results = job, previous_results
        self._signatures: dict[str, int | None] = {}
        self.listed_at = time.time()
        self.unstable_names: list[str] = []
        self.inputs = list_job_inputs(job)
        self.changed_names = self._find_changed()

    def refresh(self) -> None:
        """List the inputs again. A manifest that lost rows may be half written, so is ignored.

        Raises:
            UnavailableError: if they can no longer be listed.
        """
        try:
            inputs = list_job_inputs(self._job)
        except LangCBMError as error:
            raise UnavailableError(f"The inputs changed during the job. {error}") from error
        if self.inputs.is_manifest and (
            inputs.id_columns != self.inputs.id_columns
            or find_missing_rows(iter_names_with_ids(self.inputs), inputs)
        ):
            self.unstable_names = [str(self._job.source)]
        else:
            if removed_names := sorted(set(self.inputs.names).difference(inputs.names)):
                names_text = format_list(map(escape_path, removed_names))
                print(f"Inputs were removed during the run: {names_text}.", file=sys.stderr)
            self.inputs, self.unstable_names = inputs, []
        self.changed_names = self._find_changed()

    def invalidate(self, name: str) -> None:
        """Make the next `refresh` treat `name` as modified."""
        del self._signatures[name]

    def _find_changed(self) -> list[str]:
        """A signature is taken before its file is read, so no later write can go unnoticed."""
        previous_signatures, root = self._signatures, self.inputs.root
        self._signatures = {name: _get_signature(root / name) for name in self.inputs.names}
        names = [
            name
            for name, signature in self._signatures.items()
            if name not in previous_signatures or previous_signatures[name] != signature
        ]
        return (
            self.previous_results.find_outdated(names, self.inputs)
            if self.previous_results
            else names
        )


class JobScorer:
    """Fills the journal. Images that may crash the decoder are decoded in a child process."""

    def __init__(
        self,
        job: Job,
        model: Model,
        workspace: JobWorkspace,
        journal: Journal,
        monitor: InputMonitor,
    ) -> None:
        self._job, self._model, self._journal, self._monitor = job, model, journal, monitor
        self._crash_marker = workspace.crash_marker
        self._root = monitor.inputs.root.resolve()
        self._failed_names: list[str] = []
        # A manifest loses rows on purpose, but a directory listing shrinks if a share unmounts.
        readable_names: Iterable[str] = journal.iter_readable_names()
        if not job.source.is_dir():
            readable_names = set(readable_names).intersection(monitor.inputs.names)
        self.mount_monitor = MountMonitor(self._root, readable_names)

    def score_until_stable(self) -> None:
        """Give each input a current entry. One that never stops changing gets a `failed` one."""
        self.mount_monitor.check_directories()
        monitor, names = self._monitor, self._list_pending()
        self._report_start(len(names))
        for pass_number in range(1, MAX_PASSES + 1):
            self._score_names(names)
            self._wait_for_writers()
            self.mount_monitor.check_directories()
            listed_at = time.time()
            monitor.refresh()
            names = self._list_pending()
            if names and pass_number == MAX_PASSES:
                self._journal.append_predictions((name, UNSTABLE_FILE_PREDICTION) for name in names)
                monitor.unstable_names += map(escape_path, names)
                return
            monitor.listed_at = listed_at
            if not names:
                return
            print(f"Scoring {len(names)} inputs that changed during the run.", file=sys.stderr)

    def _list_pending(self) -> list[str]:
        retryable = self._journal.list_retryable()
        return [
            name
            for name in self._monitor.changed_names
            if name in retryable or not self._journal.is_current(name, self._root)
        ]

    def _report_start(self, pending_count: int) -> None:
        total_count = len(self._monitor.changed_names)
        if self._monitor.previous_results:
            print(
                f"Updating {self._job.output_path}: {total_count} inputs need scoring.",
                file=sys.stderr,
            )
        if entry_count := len(self._journal):
            done_count, version = total_count - pending_count, self._model.version
            message = f"Resuming with model {version}: {done_count} of {total_count} are done."
            if stale_count := entry_count - done_count - len(self._journal.list_retryable()):
                message += f" {stale_count} more have changed or gone since, so are not used."
            print(message, file=sys.stderr)

    def _score_names(self, names: list[str]) -> None:
        if not names:
            return
        isolated_names = self._list_out_of_memory(names)
        with (
            self._mark_decoding() as after_crash,
            closing(
                self._predict(names, isolated_names, after_crash=after_crash)
            ) as named_predictions,
        ):
            monitored = self._track_unreadable(
                self.mount_monitor.monitor_predictions(named_predictions)
            )
            self._journal.append_predictions(
                tqdm(monitored, "Scoring", len(names), unit="image", disable=None)
            )

    def _list_out_of_memory(self, names: list[str]) -> set[str]:
        """Return the names whose last attempt ran out of memory, and may have been killed."""
        codes, previous_results = self._journal.list_retryable(), self._monitor.previous_results
        if previous_results:
            codes |= {
                name: previous_results.restore_prediction(name).reason_code
                for name in names
                if name in previous_results
            }
        return {name for name, code in codes.items() if code == "out_of_memory"}

    def _predict(
        self, names: list[str], isolated_names: Collection[str], *, after_crash: bool
    ) -> Generator[tuple[str, Prediction], None, None]:
        """Yield the predictions, and record each inference configuration with its first one."""
        job, model, root = self._job, self._model, self._root
        if job.cluster:
            with require_extra("cluster", "Scoring on a cluster"):
                from langcbm.deploy.batch.cluster import score_on_cluster
            predictions = score_on_cluster(
                job.cluster, job.model, model, root, names, isolated_names, after_crash=after_crash
            )
        else:
            predictions = self._predict_locally(names, isolated_names, after_crash=after_crash)
        last_config = None
        with closing(predictions):
            for name, prediction, config in predictions:
                if config is not last_config:
                    self._journal.add_inference_config(last_config := config)
                yield name, prediction

    def _predict_locally(
        self, names: list[str], isolated_names: Collection[str], *, after_crash: bool
    ) -> Generator[tuple[str, Prediction, InferenceConfig], None, None]:
        model, root, config = self._model, self._root, self._model.inference_config
        in_flight_count = 2 * config.batch_size if after_crash else 0  # `stream` holds two batches
        suspects, others = partition_for_isolation(names, isolated_names, in_flight_count)
        predictions = predict_isolated(model, [root / name for name in suspects])
        for name, prediction in zip(suspects, predictions, strict=True):
            report_failure(root / name, prediction)
            yield name, prediction, config
        predictions = model.stream(root / name for name in others)
        for name, prediction in zip(others, predictions, strict=True):
            yield name, prediction, config

    @contextmanager
    def _mark_decoding(self) -> Iterator[bool]:
        """Yield whether the last run ended abnormally. The marker stays if this one does."""
        after_crash = self._crash_marker.exists()
        self._crash_marker.touch()
        try:
            yield after_crash
        except LangCBMError as error:
            # A cluster may be unavailable because an image has killed every worker.
            if not after_crash and not isinstance(error, ClusterUnavailableError):
                self._crash_marker.unlink()
            raise
        self._crash_marker.unlink()

    def _track_unreadable(
        self, named_predictions: Iterable[tuple[str, Prediction]]
    ) -> Iterator[tuple[str, Prediction]]:
        for name, prediction in named_predictions:
            if prediction.reason_code == "unreadable":
                self._failed_names.append(name)
                self._monitor.invalidate(name)  # a brief outage changes no metadata
            yield name, prediction

    def _wait_for_writers(self) -> None:
        """Give the writer of a half-written file time to write again, so that `refresh` sees it."""
        modified_at = 0.0
        while self._failed_names:
            with suppress(OSError):
                status = (self._root / self._failed_names.pop()).stat()
                modified_at = max(modified_at, status.st_mtime)
        time.sleep(
            min(max(modified_at + WRITE_DEBOUNCE_SECONDS - time.time(), 0), WRITE_DEBOUNCE_SECONDS)
        )


def _get_signature(path: Path) -> int | None:
    """Changes with any write to the file or replacement of it, even one that restores its mtime."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))
