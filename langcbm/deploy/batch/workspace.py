"""The directory of an unfinished job, and the atomic commit of its outputs.

The outputs are written to temporary files and synced, and then the run record is written as the
commit marker. Before that point a rerun writes them again; after it, a rerun only completes the
renaming.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from langcbm.deploy.batch.job import RunRecord, get_run_record_path
from langcbm.errors import LangCBMError
from langcbm.files import atomic_write, commit_path, sync_directory
from langcbm.hashing import hash_file, hash_text


class JobWorkspace:
    """A hidden directory beside the results, which exists only while their job is unfinished."""

    def __init__(self, results_path: Path) -> None:
        self.results_path = results_path
        self.run_record_path = get_run_record_path(results_path)
        self.directory = results_path.with_name(f".{results_path.name}.job")
        self.journal_path = self.directory / "journal.sqlite"
        self.temporary_results_path = self.directory / "results.partial"
        self.crash_marker = self.directory / "decoding"
        """Exists while images are decoded, so a run that finds it follows an abnormal end."""
        self._commit_marker_path = self.directory / "sealed.json"

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """The operating system releases this lock when the process ends, even on a kill."""
        path = self.results_path.with_name(f".{self.results_path.name}.lock")
        lock = FileLock(path, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise LangCBMError(f"Another job is writing {self.results_path} right now.") from None
        try:
            yield
        finally:
            with suppress(OSError):  # Windows keeps an open file, and filelock removes it there
                path.unlink()
            lock.release()

    def create_directory(self) -> None:
        """Also renames the run record of moved results, so it is not taken for this job's."""
        if self.run_record_path.exists() and not self.results_path.exists():
            written_at = datetime.fromtimestamp(self.run_record_path.stat().st_mtime, UTC)
            name = f"{self.results_path.name}.{written_at:%Y%m%dT%H%M%S.%f}"
            self.run_record_path.rename(get_run_record_path(self.results_path.with_name(name)))
        self.directory.mkdir(exist_ok=True)
        sync_directory(self.directory.parent)

    def remove_directory(self) -> None:
        if self.directory.exists():
            shutil.rmtree(self.directory)

    def read_run_record(self) -> RunRecord | None:
        """Return the record of the results, or None if there are no results.

        Raises:
            LangCBMError: if the results are not as a job wrote them.
        """
        if not os.path.lexists(self.results_path):
            return None
        if not self.run_record_path.exists():
            require_absent(self.results_path)
        record = RunRecord.read_json(self.run_record_path)
        if hash_file(self.results_path) != record.results_sha256:
            raise LangCBMError(
                f"{self.results_path} exists already, and has changed since its job wrote it. "
                "Move it, or choose another name."
            )
        return record

    def write_commit_marker(self, record: RunRecord, listed_at: float) -> None:
        """`listed_at` becomes the record's mtime, so a newer input is one that it may lack."""
        with atomic_write(self._commit_marker_path) as temporary_path:
            record.write_json(temporary_path)
            os.utime(temporary_path, (listed_at, listed_at))

    def commit_outputs(self) -> None:
        """If the commit marker exists, rename the remaining temporary files, and the marker last.

        Only the outputs of the previous run record are replaced, and only if the results are
        unedited.
        """
        if not self._commit_marker_path.exists():
            return
        record = RunRecord.read_json(self._commit_marker_path)
        if self.temporary_results_path.exists():
            previous = self.read_run_record()
            temporary_path = record.fhir and get_temporary_fhir_path(record.fhir, record.results)
            if record.fhir and temporary_path and temporary_path.exists():
                if previous is None or previous.fhir != record.fhir:
                    require_absent(record.fhir)
                commit_path(temporary_path, record.fhir)
            commit_path(self.temporary_results_path, self.results_path)
        commit_path(self._commit_marker_path, self.run_record_path)


def get_temporary_fhir_path(fhir: Path, results_path: Path) -> Path:
    """Return a path unique to the job, beside `fhir` since a rename cannot cross file systems."""
    return fhir.with_name(f".{fhir.name}.{hash_text(str(results_path))[:8]}.partial")


def require_absent(target: Path) -> None:
    if os.path.lexists(target):
        raise LangCBMError(f"{target} exists already. Move it, or choose another name.")
