"""Updating data/confirmed, so that a kill at any point leaves either the old or the new cases."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from filelock import FileLock

from langcbm.data.confirmed import (
    CASES_DIRECTORY_NAME,
    CASES_FILENAME,
    WITHDRAWALS_FILENAME,
    StoredCase,
    StoredCases,
    Withdrawals,
)
from langcbm.errors import LangCBMError
from langcbm.files import commit_path
from langcbm.hashing import hash_file, hash_text
from langcbm.pipeline import paths
from langcbm.pipeline.repository import find_uncommitted_files, require_pulled_data, track_with_dvc

CASES_DIRECTORY = paths.DATA / CASES_DIRECTORY_NAME


class CaseStore:
    def __init__(self, project: Path) -> None:
        self._project, self._directory = project, project / CASES_DIRECTORY
        # Holds the data version that a run started to change, until DVC tracks the next one.
        self._update_marker = project / ".dvc" / "tmp" / "learn.begun"
        tracked_paths = [
            path for path in (paths.DATA, CASES_DIRECTORY) if (project / f"{path}.dvc").exists()
        ]
        self._data_version = hash_text(
            *(hash_file(project / f"{path}.dvc") for path in tracked_paths)
        )
        self._require_current_version(tracked_paths)
        self.cases = StoredCases.from_directory(self._directory).cases
        self.withdrawals = Withdrawals.from_directory(self._directory).entries

    @classmethod
    @contextmanager
    def open_locked(cls, project: Path) -> Iterator[Self]:
        """Open the store, after waiting for any other `learn` process in `project`."""
        with FileLock(project / ".dvc" / "tmp" / "learn.lock"):
            yield cls(project)

    def get_image_path(self, case: StoredCase) -> Path:
        return self._directory / case.image_path

    def write_image(self, case: StoredCase, content: bytes) -> None:
        self._write_file(self.get_image_path(case), content)

    def save(self, cases: Sequence[StoredCase], withdrawals: Mapping[str, int]) -> None:
        """Write the cases, whose images must be stored already, and track them with DVC.

        This also completes the update of a killed run.
        """
        if not cases and not self._directory.exists():
            return
        # First, so that no case is ever missing without a record of its withdrawal.
        if withdrawals != self.withdrawals:
            record = Withdrawals(entries=dict(sorted(withdrawals.items())))
            text = f"{record.model_dump_json(indent=2)}\n"
            self._write_file(self._directory / WITHDRAWALS_FILENAME, text.encode())
        content = StoredCases(cases=tuple(sorted(cases, key=lambda case: case.id)))
        self._write_file(
            self._directory / CASES_FILENAME, f"{content.model_dump_json(indent=2)}\n".encode()
        )
        for unused_image in set(self._directory.glob("images/case-*")) - set(
            map(self.get_image_path, cases)
        ):
            unused_image.unlink()
        try:
            track_with_dvc(self._project, CASES_DIRECTORY)
        except LangCBMError as error:
            raise LangCBMError(
                f"The cases are saved, but not yet versioned. Run this again.\n{error}"
            ) from error
        self._update_marker.unlink()

    def _require_current_version(self, tracked_paths: Sequence[Path]) -> None:
        """Saving over cases that were never pulled would drop them from the next version."""
        for path in tracked_paths:
            if not (self._project / path).exists():
                raise LangCBMError(
                    f"{self._project / path} is missing, though {path}.dvc tracks it. "
                    "Run `dvc checkout` or `dvc pull`."
                )
        if self._update_marker.exists() and self._update_marker.read_text() == self._data_version:
            return  # a killed run caused the differences
        if files := find_uncommitted_files(self._project, CASES_DIRECTORY):
            raise LangCBMError(
                f"The data on disk is not the version that DVC tracks, starting with {files[0]}, "
                "so saving now could drop another user's cases. Run `dvc pull` (with no "
                "remote, `dvc checkout`), and then this again. "
                f"If you edited {CASES_DIRECTORY} yourself, "
                f"keep that with `dvc add {CASES_DIRECTORY}`."
            )
        require_pulled_data(self._project)

    def _write_file(self, file: Path, content: bytes) -> None:
        self._update_marker.write_text(self._data_version)
        file.parent.mkdir(parents=True, exist_ok=True)
        # A fixed name, so that the next run overwrites what a killed run left for DVC to track.
        temporary_path = self._directory / ".draft"
        temporary_path.write_bytes(content)
        commit_path(temporary_path, file)
