"""The results of a finished job, from which an update keeps every row that is still valid."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import cast

from langcbm.concepts.schema import Schema
from langcbm.deploy.batch.job import RunRecord, get_run_record_path
from langcbm.deploy.batch.journal import RETRYABLE_CODES
from langcbm.deploy.batch.listing import is_directory_unavailable, iter_names_with_ids
from langcbm.files import atomic_write, sync_directory
from langcbm.images.source import hash_source
from langcbm.prediction import Prediction, ReasonCode, Status
from langcbm.scoring.inputs import ScoringInputs
from langcbm.scoring.results import (
    ResultCell,
    TextRow,
    escape_path,
    is_numeric_column,
    list_result_columns,
    parse_concept_value,
    read_results_table,
)

# Results without the column `reason_code` give a MemoryError as one of these reasons.
_VERSION_1_MEMORY_REASONS = ("damaged", "Unable to allocate")


class FinishedResults:
    """Rows are looked up by input name. A file that a manifest lists twice has equal results."""

    def __init__(self, path: Path, record: RunRecord, schema: Schema) -> None:
        self.record = record
        self._path, self._schema, self._columns = path, schema, list_result_columns(schema)
        column_names, rows = read_results_table(path, is_unmodified=True)
        self._id_start = len(column_names) - len(record.input.id_columns)
        self._stored_columns = column_names[: self._id_start]
        self._rows: dict[str, list[TextRow]] = defaultdict(list)
        for row in rows:
            self._rows[row[0]].append(row)
        self._outdated_paths: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return escape_path(name) in self._rows

    def iter_completed_rows(self) -> Iterator[tuple[str, TextRow]]:
        """Yield the path and the ids of each row that is not `failed`."""
        for path, rows in self._rows.items():
            if not self._has_failed(path):
                yield from ((path, row[self._id_start :]) for row in rows)

    def find_outdated(self, names: list[str], inputs: ScoringInputs) -> list[str]:
        """Return the `names` that need scoring, and keep the rows of the others.

        A row is kept if its file is missing, since the file may have been archived.
        """
        listed_ids = defaultdict(list)
        if inputs.is_manifest:
            for name, ids in iter_names_with_ids(inputs):
                listed_ids[name].append(ids)
        outdated_names = []
        for name in names:
            path = escape_path(name)
            if self._is_current(path, inputs.root / name, listed_ids.get(name, [()])):
                self._outdated_paths.discard(path)
            else:
                self._outdated_paths.add(path)
                outdated_names.append(name)
        return outdated_names

    def merge_inputs(self, inputs: ScoringInputs) -> tuple[ScoringInputs, set[str]]:
        """Return the inputs of the updated results, and the paths whose rows are kept."""
        listed_paths = set(map(escape_path, inputs.names))
        kept_paths = (listed_paths & self._rows.keys()) - self._outdated_paths
        if inputs.is_manifest:
            return inputs, kept_paths
        unlisted_paths = self._rows.keys() - listed_paths
        removed_paths = [p for p in unlisted_paths if self._is_kept_unlisted(p, inputs.root / p)]
        merged_inputs = replace(inputs, names=sorted([*inputs.names, *removed_paths]))
        return merged_inputs, kept_paths.union(removed_paths)

    def has_obsolete_rows(self, inputs: ScoringInputs) -> bool:
        return len(self.merge_inputs(inputs)[1]) < len(self._rows)

    def get_cells(self, name: str) -> dict[str, ResultCell]:
        """Return the result cells of `name` as they were written, without its ids."""
        texts = self._get_texts(escape_path(name))
        cells: dict[str, ResultCell] = {}
        for column in self._columns:
            text = texts.get(column, "")
            cells[column] = (float(text) if text else None) if is_numeric_column(column) else text
        return cells

    def restore_prediction(self, name: str) -> Prediction:
        """Return the prediction of `name`, without its probabilities and evidence."""
        texts = self._get_texts(escape_path(name))
        status, reason_code = texts["status"], texts.get("reason_code")
        if reason_code is None and status == "failed":
            is_memory_error = texts["reason"].startswith(_VERSION_1_MEMORY_REASONS)
            reason_code = "out_of_memory" if is_memory_error else None
        return Prediction(
            cast(Status, status),
            texts["reason"],
            label=texts["label"] or None,
            description=texts["description"],
            concepts={
                group_name: parse_concept_value(text, group)
                for group_name, group in self._schema.groups.items()
                if (text := texts[f"concept.{group_name}"])
            },
            foreign=texts["foreign"] == "yes",
            sha256=texts["sha256"] or None,
            reason_code=cast(ReasonCode, reason_code or ""),
        )

    @property
    def archive_directory(self) -> Path:
        """Named by the run record, so a repeated attempt at one update uses the same directory."""
        name = f"{self.record.finished:%Y%m%dT%H%M%S.%f}"
        return self._path.with_name(f"{self._path.name}.superseded") / name

    def archive_if_superseded(self, kept_paths: set[str]) -> Path | None:
        """Copy the results, run record and corrections if the update replaces a result.

        A correction names its row by path and hash, so `review` and `export` need the old row.
        """
        if all(map(self._has_failed, self._rows.keys() - kept_paths)):
            return None
        corrections = self._path.with_name(f"{self._path.name}.corrections.jsonl")
        for path in filter(Path.exists, (self._path, get_run_record_path(self._path), corrections)):
            with atomic_write(self.archive_directory / path.name) as temporary_path:
                shutil.copyfile(path, temporary_path)
        sync_directory(self.archive_directory.parent)
        return self.archive_directory

    def _is_current(self, path: str, file: Path, listed_ids: list[TextRow]) -> bool:
        if path not in self._rows:
            return False
        if sorted(listed_ids) != sorted(row[self._id_start :] for row in self._rows[path]):
            return False
        prediction = self.restore_prediction(path)
        if prediction.reason_code in RETRYABLE_CODES:
            return False
        return hash_source(file) in (prediction.sha256, None)

    def _is_kept_unlisted(self, path: str, file: Path) -> bool:
        """A `failed` row is dropped with its file, such as a partial upload that was renamed."""
        if self._has_failed(path):
            return is_directory_unavailable(file.parent)
        return self._is_current(path, file, [()])

    def _has_failed(self, path: str) -> bool:
        return self._get_texts(path)["status"] == "failed"

    def _get_texts(self, path: str) -> dict[str, str]:
        return dict(zip(self._stored_columns, self._rows[path][0], strict=False))
