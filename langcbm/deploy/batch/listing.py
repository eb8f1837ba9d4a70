"""Lists and hashes a job's inputs, and distinguishes an unmounted share from a missing file."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import date
from itertools import repeat
from pathlib import Path

from langcbm.deploy.batch.job import Job, get_run_record_path
from langcbm.errors import LangCBMError, UnavailableError
from langcbm.images.source import hash_source
from langcbm.prediction import Prediction
from langcbm.scoring.inputs import ScoringInputs, find_inputs, normalize_path


def list_job_inputs(job: Job) -> ScoringInputs:
    """List the inputs, excluding the job's outputs if they are in the input directory."""
    inputs = find_inputs(job.source, job.image_column)
    if not job.source.is_dir():
        return inputs
    root = inputs.root.resolve()
    if job.dicom_sr and job.dicom_sr.is_relative_to(root):
        raise LangCBMError(f"Reports in {job.dicom_sr} would be taken for images of {job.source}.")
    outputs = filter(None, (job.output_path, get_run_record_path(job.output_path), job.fhir))
    output_names = {
        path.relative_to(root).as_posix() for path in outputs if path.is_relative_to(root)
    }
    names = [name for name in inputs.names if name not in output_names]
    return replace(inputs, names=names)


def iter_names_with_ids(inputs: ScoringInputs) -> Iterator[tuple[str, tuple[str, ...]]]:
    return zip(inputs.names, inputs.ids or repeat(()), strict=False)


def find_missing_rows(
    rows: Iterable[tuple[str, tuple[str, ...]]], inputs: ScoringInputs
) -> list[str]:
    """Return the paths of the `rows`, each a path and its ids, that `inputs` does not list."""
    expected_rows, listed_rows = (
        Counter((normalize_path(name), ids) for name, ids in pairs)
        for pairs in (rows, iter_names_with_ids(inputs))
    )
    return [name for name, _ in expected_rows - listed_rows]


class InputHasher:
    """A hash that changes if an input is added, removed, renamed, modified or given other ids."""

    def __init__(self, inputs: ScoringInputs) -> None:
        self._hash = hashlib.sha256(json.dumps(inputs.id_columns).encode())

    def add_input(self, name: str, ids: tuple[str, ...], sha256: str | None) -> None:
        self._hash.update(json.dumps([name, ids, sha256]).encode())

    def __str__(self) -> str:
        return self._hash.hexdigest()


def hash_inputs(inputs: ScoringInputs) -> str:
    """Return the `InputHasher` digest of the files' current content."""
    hasher = InputHasher(inputs)
    for name, ids in iter_names_with_ids(inputs):
        hasher.add_input(name, ids, hash_source(inputs.root / name))
    return str(hasher)


class MountMonitor:
    """Checks the directories that have held a readable input. Each may be a separate mount."""

    def __init__(self, root: Path, readable_names: Iterable[str]) -> None:
        self._root = root
        self._known_directories = {str(root), *map(self._get_directory, readable_names)}

    def monitor_predictions(
        self, named_predictions: Iterable[tuple[str, Prediction]]
    ) -> Iterator[tuple[str, Prediction]]:
        """Yield the predictions, but raise `UnavailableError` for a failure due to an outage."""
        for name, prediction in named_predictions:
            directory = self._get_directory(name)
            if prediction.sha256 is not None:
                self._known_directories.add(directory)
            elif directory in self._known_directories:
                _require_directory(directory)
            yield name, prediction
        # With one directory for each patient, an outage affects directories never opened before.
        self.check_directories()

    def check_directories(self) -> None:
        for directory in sorted(self._known_directories):
            _require_directory(directory)

    def _get_directory(self, name: str) -> str:
        """Return the directory of `name`, or of its target if it is a symlink."""
        path = self._root / name
        is_symlink = os.path.islink(path)  # noqa: PTH114  (pathlib's raises on a stale mount)
        return str((Path(os.path.realpath(path)) if is_symlink else path).parent)


def check_source_available(source: Path) -> None:
    """Raise `UnavailableError` if `source` is missing. Its job has rows, so it is no typo."""
    if not os.path.isfile(source) and is_directory_unavailable(source):  # noqa: PTH113
        raise UnavailableError(f"{source} has gone.")


def check_empty_source(source: Path) -> None:
    """Check that `source` has no images because none arrived, for `--allow-empty`.

    Raises:
        UnavailableError: if it is absent and its parent is empty, as an unmounted share is.
        LangCBMError: if it is absent and may be mistyped.
    """
    if source.is_dir():
        return
    parent = source.absolute().parent
    try:
        day = date.fromisoformat(source.name)
    except ValueError:
        day = date.max
    if day > date.today() or os.path.lexists(source) or not parent.is_dir():
        raise LangCBMError(
            f"There is no file or directory {source}. --allow-empty accepts an absent INPUT only "
            "if its parent exists and its name is a date, such as 2024-01-31, up to today's."
        )
    if is_directory_unavailable(parent):
        raise UnavailableError(
            f"{parent} is empty or cannot be listed, like a share that is not mounted. "
            "If it is mounted, create a file named .mounted in it."
        )


def _require_directory(directory: str) -> None:
    if is_directory_unavailable(directory):
        raise UnavailableError(
            f"{directory} has gone or is empty, and it held inputs of this job. "
            "If they were removed on purpose, create that directory with a file named .removed."
        )


def is_directory_unavailable(directory: str | Path) -> bool:
    """Whether `directory` is empty, absent or fails to list, as an unmounted share is."""
    try:
        with os.scandir(directory) as entries:
            return not any(entries)
    except PermissionError:  # its files may still be opened by name
        return False
    except OSError:
        return True
