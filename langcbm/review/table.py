"""Reading a results file with its run record, and restoring the prediction of a row."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress
from operator import itemgetter
from pathlib import Path
from typing import get_args

from langcbm.bottleneck.decision import Bottleneck
from langcbm.deploy.batch.job import RunRecord, get_run_record_path
from langcbm.errors import LangCBMError, format_list
from langcbm.hashing import hash_file
from langcbm.prediction import Prediction, ReasonCode, Status, infer_reason_code
from langcbm.review.corrections import CaseKey
from langcbm.scoring.results import (
    TextRow,
    is_marked_ood,
    is_result_column,
    parse_concept_probabilities,
    parse_probability,
    read_results_table,
    unescape_path,
)
from langcbm.tables.normalization import normalize_column_name, normalize_value
from langcbm.vlm.outputs import VlmOutput

REQUIRED_RESULT_COLUMNS = (
    "path",
    "status",
    "reason",
    "label",
    "description",
    "sha256",
    "model_version",
)

_STATUSES: dict[str, Status] = {status: status for status in get_args(Status)}
_REASON_CODES: dict[str, ReasonCode] = {code: code for code in get_args(ReasonCode) if code}
# Version 1 of the results lacks these columns, so its manifest could have used their names.
_ADDED_COLUMN_PATTERNS = {
    "reason_code": re.compile("|".join(_REASON_CODES)),
    "model_hash": re.compile("[0-9a-f]{64}"),
}


class ResultsTable:
    """A read-only results file. Rows are indexed from 0, in file order."""

    def __init__(self, path: Path, images: Path | None = None) -> None:
        """`images` overrides the image directory in the run record."""
        if not path.is_file():
            raise LangCBMError(f"There is no results file {path}.")
        record_path = get_run_record_path(path)
        self.path, self.image_directory = path, images
        self.file_signature = get_file_signature(path)
        self.record = RunRecord.read_json(record_path) if record_path.exists() else None
        self.column_names, self.rows = self._read_rows()
        self._id_indexes = {
            name: index for index, name in enumerate(self.column_names) if self._is_id_column(index)
        }
        self.id_column_names = list(self._id_indexes)
        """The columns that came from a manifest, or that a user added."""
        indexes = {
            name: index
            for index, name in enumerate(self.column_names)
            if name not in self._id_indexes
        }
        # Reversed, so that a result column takes precedence if two names normalize alike.
        self._column_indexes = {
            normalize_column_name(name): index for name, index in reversed(indexes.items())
        } | indexes
        if missing := [
            name for name in REQUIRED_RESULT_COLUMNS if self.find_column_index(name) is None
        ]:
            raise LangCBMError(
                f"{path} is not what `langcbm score` writes: "
                f"it has no column {format_list(missing)}."
            )
        # Drop the totals and notes that a user added below the table.
        required_cells = zip(
            *map(self.iter_column, ("status", "sha256", "model_version")), strict=True
        )
        self.rows = list(compress(self.rows, map(any, required_cells)))
        if not self.rows:
            raise _build_empty_error(path)
        self.statuses = self._read_statuses()

    def __len__(self) -> int:
        return len(self.rows)

    def find_column_index(self, column_name: str) -> int | None:
        """Return the index of a result column. An id column of the same name does not count."""
        if column_name in self._column_indexes:
            return self._column_indexes[column_name]
        return self._column_indexes.get(normalize_column_name(column_name))

    def iter_column(self, column_name: str) -> Iterator[str]:
        index = self.find_column_index(column_name)
        return iter([""] * len(self)) if index is None else map(itemgetter(index), self.rows)

    def get_cell(self, row: int, column_name: str) -> str:
        index = self.find_column_index(column_name)
        return "" if index is None else self.rows[row][index]

    @cached_property
    def case_keys(self) -> list[CaseKey]:
        return list(
            map(CaseKey, self.iter_column("path"), map(str.lower, self.iter_column("sha256")))
        )

    def get_id_columns(self) -> list[Iterator[str]]:
        """Return the cells of each column of `id_column_names`."""
        return [map(itemgetter(index), self.rows) for index in self._id_indexes.values()]

    def get_ids(self, row: int) -> dict[str, str]:
        """Return the row's id cells, by their column names in the manifest."""
        names = self.record.input.id_columns if self.record else {}
        return {
            names.get(name, name): self.rows[row][index] for name, index in self._id_indexes.items()
        }

    def get_reason_code(self, row: int) -> ReasonCode:
        """Return the cell `reason_code`, or the inferred code of a row that has none."""
        if self.statuses[row] == "scored":
            return ""
        stored_code = _REASON_CODES.get(normalize_value(self.get_cell(row, "reason_code")))
        return stored_code or infer_reason_code(self.statuses[row], self.get_cell(row, "reason"))

    def is_ood(self, row: int) -> bool:
        cells = (
            self.get_cell(row, column_name) for column_name in ("foreign", "reason", "reason_code")
        )
        return is_marked_ood(*cells)

    @cached_property
    def image_root(self) -> Path:
        """The directory to which the `path` cells are relative."""
        root = self.image_directory or (self.record.input.root if self.record else None)
        if root is None:
            raise LangCBMError(
                f"{get_run_record_path(self.path).name} is not beside {self.path}. "
                "Put it there, or name the image directory with --images."
            )
        if not root.is_dir():
            raise LangCBMError(
                f"The image directory {root} is missing. If it has moved, name it with --images."
            )
        return root.resolve()

    def get_image_path(self, key: CaseKey) -> Path:
        return self.image_root / unescape_path(key.path)

    def _read_rows(self) -> tuple[TextRow, list[TextRow]]:
        record = self.record
        if record is None or record.results_sha256 != hash_file(self.path):
            return read_results_table(self.path)
        if record.counts.inputs == 0:
            raise _build_empty_error(self.path)
        return read_results_table(self.path, is_unmodified=True)

    def _is_id_column(self, index: int) -> bool:
        column_name = self.column_names[index]
        recorded_id_columns = self.record.input.id_columns if self.record else ()
        if column_name in recorded_id_columns or not is_result_column(column_name):
            return True
        if pattern := _ADDED_COLUMN_PATTERNS.get(normalize_column_name(column_name)):
            values = set(map(normalize_value, {cells[index] for cells in self.rows})) - {""}
            return bool(values) and not any(map(pattern.fullmatch, values))
        return False

    def _read_statuses(self) -> list[Status]:
        cells, statuses_by_cell = list(self.iter_column("status")), {}
        for cell in dict.fromkeys(cells):
            if (status := _STATUSES.get(normalize_value(cell))) is None:
                path_cell = self.get_cell(cells.index(cell), "path")
                raise LangCBMError(
                    f"{self.path}: the status of {path_cell!r} must be "
                    f"scored, review or failed, not {cell!r}."
                )
            statuses_by_cell[cell] = status
        return list(map(statuses_by_cell.__getitem__, cells))


def get_file_signature(results: Path) -> tuple[int, ...]:
    """Return a value that changes whenever the results or their run record are replaced."""
    signature: list[int] = []
    for path in (results, get_run_record_path(results)):
        with suppress(OSError):
            status = path.stat()
            signature += status.st_ino, status.st_size, status.st_mtime_ns
    return tuple(signature)


def _build_empty_error(results: Path) -> LangCBMError:
    return LangCBMError(f"{results} has no rows: no image was scored, so there is no case in it.")


def parse_result_row(table: ResultsTable, row: int, bottleneck: Bottleneck) -> Prediction:
    """Recompute concepts and label from the description: spreadsheets convert cells to dates."""
    status, reason = table.statuses[row], table.get_cell(row, "reason")
    reason_code = table.get_reason_code(row)
    if status == "failed":
        return Prediction(status, reason, reason_code=reason_code)
    (prediction,) = bottleneck.predict_labels([VlmOutput(table.get_cell(row, "description"))])
    # Only an empty cell shows that a group's list of values may have been truncated.
    concepts = {
        group: value
        for group, value in prediction.concepts.items()
        if table.get_cell(row, f"concept.{group}")
    }
    probabilities = parse_concept_probabilities(
        partial(table.get_cell, row), concepts, bottleneck.schema
    )
    is_ood = table.is_ood(row)
    has_label = bool(table.get_cell(row, "label") and prediction.label) and not is_ood
    return replace(
        prediction,
        status=status,
        reason=reason,
        reason_code=reason_code,
        label=prediction.label if has_label else None,
        confidence=parse_probability(table.get_cell(row, "confidence")) if has_label else None,
        evidence=prediction.evidence if has_label else {},
        concepts=concepts,
        probabilities=probabilities,
        foreign=is_ood,
        sha256=table.case_keys[row].sha256,
    )
