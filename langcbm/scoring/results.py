"""The result table: its columns, the format of each cell, and its files.

Each cell's parser stands beside its formatter. A table is written as CSV, JSON Lines or Parquet
with bounded memory, and can be read even after a spreadsheet has saved it again.
"""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from langcbm.concepts.schema import ConceptValue, Group, Schema, to_value_tuple
from langcbm.errors import LangCBMError
from langcbm.prediction import Prediction, infer_reason_code
from langcbm.tables.formulas import escape_formula, unescape_formula
from langcbm.tables.normalization import YES_VALUES, normalize_column_name, normalize_value
from langcbm.tables.sheet import read_sheet

ResultCell = str | float | None
ResultRows = Iterable[Sequence[ResultCell]]
TextRow = tuple[str, ...]
ColumnTypes = dict[str, type[str] | type[float]]
TableWriter = Callable[[Path, ColumnTypes, ResultRows], None]

MIN_ALTERNATIVE_PROBABILITY = 0.001
"""The column `doubts` omits a value whose probability is closer than this to the stated 0 or 1."""

_LEADING_COLUMNS = ("path", "status", "reason", "label", "confidence", "description")
_TRAILING_COLUMNS = (
    "sha256",
    "model_version",
    "top_concepts",
    "foreign",
    "doubts",
    "reason_code",
    "model_hash",
)
_ALTERNATIVE_PATTERN = re.compile(r"(?:^|; )(.+?) \(([01]\.\d+)\)(?=; |$)")
_ESCAPED_BYTE_PATTERN = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_PARQUET_ROW_GROUP_SIZE = 2048


def list_result_columns(schema: Schema) -> list[str]:
    return list(build_result_row("", Prediction("failed"), schema, ""))


def build_result_row(
    path: str, prediction: Prediction, schema: Schema, model_version: str, model_hash: str = ""
) -> dict[str, ResultCell]:
    """Return the cells of `prediction` by column name, in column order.

    `model_hash` is optional because the entry file of a stored format 1 model does not pass it.
    """
    cells: dict[str, ResultCell] = {
        "path": path,
        "status": prediction.status,
        "reason": prediction.reason,
        "label": prediction.label or "",
        "confidence": None if prediction.confidence is None else round(prediction.confidence, 4),
        "description": prediction.description,
    }
    for group in schema.groups:
        cells[f"concept.{group}"] = format_concept_value(prediction.concepts.get(group))
        cells[f"probability.{group}"] = compute_value_probability(prediction, group)
    contributions = prediction.evidence.items()
    return cells | {
        "sha256": prediction.sha256 or "",
        "model_version": model_version,
        "top_concepts": "; ".join(f"{name} ({weight:+.2f})" for name, weight in contributions),
        "foreign": "yes" if prediction.foreign else "no",
        "doubts": _format_alternatives(prediction),
        "reason_code": prediction.reason_code,
        "model_hash": model_hash,
    }


# The entry files of stored MLflow models import these two names.
columns = list_result_columns
row = build_result_row


def is_result_column(column_name: str) -> bool:
    """Whether `column_name`, once normalized, is a result column of some schema."""
    is_group_column = normalize_value(column_name).startswith(("concept.", "probability."))
    fixed_columns = (*_LEADING_COLUMNS, *_TRAILING_COLUMNS)
    return is_group_column or normalize_column_name(column_name) in fixed_columns


def is_numeric_column(column_name: str) -> bool:
    """Whether the column holds float or None. Every other column holds text, possibly empty."""
    return column_name == "confidence" or column_name.startswith("probability.")


def get_column_types(column_names: Iterable[str]) -> ColumnTypes:
    return {name: float if is_numeric_column(name) else str for name in column_names}


def disambiguate_id_columns(id_columns: Sequence[str], reserved_names: Iterable[str]) -> list[str]:
    """Prefix `input.` to each name that collides, ignoring case as many table readers do."""
    used_names, column_names = {name.casefold() for name in reserved_names}, []
    for name in id_columns:
        while name.casefold() in used_names:
            name = f"input.{name}"
        used_names.add(name.casefold())
        column_names.append(name)
    return column_names


def escape_path(name: str) -> str:
    """Return the `path` cell. A file name need not be UTF-8, but every table format requires it."""
    return name.encode(errors="backslashreplace").decode()


def unescape_path(cell: str) -> str:
    """Return the file name of a `path` cell: the inverse of `escape_path`."""
    return _ESCAPED_BYTE_PATTERN.sub(lambda match: chr(int(match[1], 16)), cell)


def is_marked_ood(ood_cell: str, reason: str, reason_code: str = "") -> bool:
    """Whether the cell `foreign`, `reason` or `reason_code` marks a row as out of distribution.

    One cell is sufficient, so that deleting a column does not release a withheld label.
    """
    codes = (normalize_value(reason_code), infer_reason_code("review", reason))
    return normalize_value(ood_cell) in YES_VALUES or "foreign" in codes


def format_concept_value(value: ConceptValue | None) -> str:
    """Return the `concept.<group>` cell, which is empty if the group has no value."""
    return "" if value is None else "; ".join(to_value_tuple(value)) or "none"


def parse_concept_value(cell: str, group: Group) -> ConceptValue:
    """Return the value of a non-empty, unedited `concept.<group>` cell."""
    if not group.is_multi_label:
        return cell
    return tuple(value for value in group.values if f"; {value}; " in f"; {cell}; ")


def compute_value_probability(prediction: Prediction, group: str) -> float | None:
    """Return the `probability.<group>` cell: the probability of the predicted value.

    For an any-of group it is the joint probability of exactly the predicted set.
    """
    if group not in prediction.probabilities or group not in prediction.concepts:
        return None
    predicted, probabilities = prediction.concepts[group], prediction.probabilities[group]
    if isinstance(predicted, str):
        return round(probabilities[predicted], 4)
    return round(_compute_joint_probability(predicted, probabilities), 4)


def _compute_joint_probability(
    predicted: tuple[str, ...], probabilities: Mapping[str, float]
) -> float:
    return math.prod(p if value in predicted else 1 - p for value, p in probabilities.items())


def parse_probability(cell: str) -> float | None:
    """Parse `0.25`, `0,25` or `25%`, also in full-width digits. Return None if not in [0, 1]."""
    cell = unicodedata.normalize("NFKC", cell)
    try:
        number = float(cell.replace(",", ".").removesuffix("%"))
    except ValueError:
        return None
    number = round(number / 100, 6) if cell.endswith("%") else number
    return number if 0 <= number <= 1 else None


def _format_alternatives(prediction: Prediction) -> str:
    """Return the `doubts` cell: the non-negligible probabilities that no other cell holds."""
    return "; ".join(
        f"{group}={value} ({p:.4f})"
        for group, probabilities in prediction.probabilities.items()
        if (predicted := prediction.concepts.get(group)) is not None
        for value, p in probabilities.items()
        if value != predicted
        and abs((value in to_value_tuple(predicted)) - p) >= MIN_ALTERNATIVE_PROBABILITY
    )


def parse_concept_probabilities(
    get_cell: Callable[[str], str], concepts: Mapping[str, ConceptValue], schema: Schema
) -> dict[str, dict[str, float]]:
    """Restore `Prediction.probabilities` from a row's cells `probability.<group>` and `doubts`.

    Args:
        get_cell: Returns the row's text in the named column, or "" if there is no such column.
        concepts: The row's predicted values. A group without a value or a probability is omitted.
        schema: The schema of the model that scored the row.
    """
    alternatives = {name: float(p) for name, p in _ALTERNATIVE_PATTERN.findall(get_cell("doubts"))}
    probabilities = {}
    for name, group in schema.groups.items():
        if name not in concepts:
            continue
        if (confidence := parse_probability(get_cell(f"probability.{name}"))) is not None:
            stored = {
                value: alternatives[key]
                for value in group.values
                if (key := f"{name}={value}") in alternatives
            }
            probabilities[name] = _complete_probabilities(group, concepts[name], confidence, stored)
    return probabilities


def _complete_probabilities(
    group: Group, predicted: ConceptValue, confidence: float, stored: Mapping[str, float]
) -> dict[str, float]:
    """Distribute the probability that `stored` does not explain evenly over the other values."""
    if isinstance(predicted, str):
        known = {**stored, predicted: confidence}
        remainder = max(1 - sum(known.values()), 0) / max(len(group.values) - len(known), 1)
        return {value: known.get(value, remainder) for value in group.values}
    explained = _compute_joint_probability(predicted, stored)
    # Rounding leaves a small product too few digits to determine the other values.
    unexplained = min(confidence / explained, 1) if explained > 0.1 else 1
    p = unexplained ** (1 / max(len(group.values) - len(stored), 1))
    return {value: stored.get(value, p if value in predicted else 1 - p) for value in group.values}


def get_table_writer(output_path: Path) -> TableWriter:
    """Return the writer of the format that the suffix of `output_path` names."""
    writers: dict[str, TableWriter] = {
        ".csv": _write_csv,
        ".jsonl": _write_json_lines,
        ".parquet": _write_parquet,
    }
    if output_path.suffix.lower() not in writers:
        raise LangCBMError(f"{output_path} must end in .csv, .jsonl or .parquet.")
    return writers[output_path.suffix.lower()]


def _write_csv(path: Path, column_types: ColumnTypes, rows: ResultRows) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(escape_formula, column_types))
        writer.writerows(map(escape_formula, cells) for cells in rows)


def _write_json_lines(path: Path, column_types: ColumnTypes, rows: ResultRows) -> None:
    with path.open("w", encoding="ascii", newline="") as file:
        file.writelines(
            json.dumps(dict(zip(column_types, cells, strict=True))) + "\n" for cells in rows
        )


def _write_parquet(path: Path, column_types: ColumnTypes, rows: ResultRows) -> None:
    from arro3.core import Array, DataType, Field, RecordBatch, RecordBatchReader, Schema
    from arro3.io import write_parquet

    arrow_types = {str: DataType.string(), float: DataType.float64()}
    schema = Schema(
        [Field(name, arrow_types[column_type]) for name, column_type in column_types.items()]
    )

    def build_batch(row_group: list[Sequence[ResultCell]]) -> RecordBatch:
        by_column = zip(zip(*row_group, strict=True), schema.types, strict=True)
        return RecordBatch(
            [Array(cells, column_type) for cells, column_type in by_column], schema=schema
        )

    remaining = iter(rows)
    row_groups = iter(lambda: list(islice(remaining, _PARQUET_ROW_GROUP_SIZE)), [])
    batches = RecordBatchReader.from_batches(schema, map(build_batch, row_groups))
    with _DeferredErrorWriter(io.FileIO(path, "w")) as file:
        write_parquet(
            batches, file, compression="snappy", max_row_group_size=_PARQUET_ROW_GROUP_SIZE
        )
    if file.error:
        raise file.error


class _DeferredErrorWriter(io.BufferedWriter):
    """Stores an OSError instead of raising it: arro3 would panic, hiding a full disk's errno."""

    error: OSError | None = None

    def write(self, content: Any, /) -> int:
        try:
            super().write(content)
        except OSError as error:
            self.error = error
        return len(content)

    def flush(self) -> None:
        try:
            super().flush()
        except OSError as error:
            self.error = error


def read_results_table(path: Path, *, is_unmodified: bool = False) -> tuple[TextRow, list[TextRow]]:
    """Return the column names and the rows, all as text.

    `is_unmodified` promises that a CSV file is exactly as it was written, which is faster to read.

    Raises:
        LangCBMError: if the file is not a complete table.
    """
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        interner, rows = _CellInterner(), _read_parquet(path)
    elif suffix == ".jsonl":
        interner, rows = _CellInterner(), _read_json_lines(path)
    else:
        interner, rows = (
            _UnescapingCellInterner(),
            _read_unmodified_csv(path) if is_unmodified else _read_edited_csv(path),
        )
    table = [tuple(map(interner.__getitem__, cells)) for cells in rows]
    if len(table) < 2:
        raise LangCBMError(f"{path} has no rows.")
    return table[0], table[1:]


class _CellInterner(dict[ResultCell, str]):
    """Converts cells to text and stores each distinct one once, since most cells repeat."""

    def __missing__(self, cell: ResultCell) -> str:
        text = self[cell] = "" if cell is None else str(cell)
        return text


class _UnescapingCellInterner(_CellInterner):
    """Also removes the quote that `escape_formula` added."""

    def __missing__(self, cell: ResultCell) -> str:
        text = self[cell] = unescape_formula(str(cell))
        return text


def _read_unmodified_csv(path: Path) -> Iterator[Iterable[ResultCell]]:
    with path.open(encoding="utf-8", newline="") as file:
        yield from csv.reader(file)


def _read_edited_csv(path: Path) -> Iterator[Iterable[ResultCell]]:
    cells_by_column = read_sheet(path).columns
    yield cells_by_column
    yield from zip(*cells_by_column.values(), strict=True)


def _read_json_lines(path: Path) -> Iterator[Iterable[ResultCell]]:
    column_names: Sequence[str] = ()
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                cells = json.loads(line)
                if not column_names:
                    yield (column_names := list(cells.keys()))
                values = tuple(map(cells.__getitem__, column_names))
                hash(values)  # rejects a list or an object as a cell
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                raise LangCBMError(f"{path} line {line_number} is not a row: {error!r}") from error
            yield values


def _read_parquet(path: Path) -> Iterator[Iterable[ResultCell]]:
    from arro3.io import read_parquet

    try:
        batches = read_parquet(path)
        yield batches.schema.names
        for batch in batches:
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
    except (GeneratorExit, KeyboardInterrupt):
        raise
    except BaseException as error:  # arro3 panics, and a panic is not an Exception
        raise LangCBMError(f"{path} is not a whole Parquet file: {error}") from error
