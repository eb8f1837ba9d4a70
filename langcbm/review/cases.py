"""A review session: a results file opened with its model, its correction log and its images."""

import io
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from langcbm.concepts.schema import Annotation
from langcbm.deploy.batch.job import get_run_record_path
from langcbm.errors import LangCBMError, format_list
from langcbm.hashing import hash_text
from langcbm.images.decode import open_image
from langcbm.images.memory import open_source
from langcbm.images.source import DecoderVersion, ImageContent, UnreadableImageError, hash_source
from langcbm.loading import load_model
from langcbm.prediction import Prediction, Status
from langcbm.review.corrections import (
    CONCEPT_FIELD_PREFIX,
    DIAGNOSIS_FIELD,
    CaseKey,
    CorrectionEntry,
    CorrectionLog,
    FieldValue,
    ReviewState,
)
from langcbm.review.table import ResultsTable, parse_result_row
from langcbm.scoring.model import Model
from langcbm.scoring.results import parse_probability
from langcbm.tables.normalization import normalize_value

_CONFIDENCE_ROUNDING_ERROR = 0.00005  # the results hold four decimals

_MAX_PREVIEW_SIDE = 8192
_MAX_COMPRESSED_PIXELS = 1_000_000


class StaleStateError(LangCBMError):
    """The state that the reviewer saw is out of date. Nothing was written."""


class UnknownCaseError(LangCBMError):
    """No row of the current results has the requested case id."""


@dataclass(frozen=True)
class ReviewCase:
    """The current state of one row.

    Attributes:
        reviewed_concepts: The concepts of `review_state` that are valid in this model's schema.
        original: The prediction in the results file.
        revised: The prediction after an intervention with `reviewed_concepts`.
    """

    row_index: int
    key: CaseKey
    history: tuple[CorrectionEntry, ...]
    review_state: ReviewState
    reviewed_concepts: Annotation
    original: Prediction
    revised: Prediction

    def get_displayed_value(self, field: str) -> FieldValue:
        """Return the reviewer's value of `field`, or else the model's."""
        if field.startswith(CONCEPT_FIELD_PREFIX):
            return self.revised.concepts.get(field.removeprefix(CONCEPT_FIELD_PREFIX))
        return self.review_state.values.get(
            field, self.revised.label if field == DIAGNOSIS_FIELD else None
        )


class ReviewSession:
    def __init__(self, table: ResultsTable, model: Model) -> None:
        self.table, self.model, self.schema = table, model, model.schema
        self.model_version = _verify_model_version(table, model)
        concept_columns = [CONCEPT_FIELD_PREFIX + group for group in model.schema.groups]
        if missing := [name for name in concept_columns if table.find_column_index(name) is None]:
            raise LangCBMError(f"{table.path} has no column {format_list(missing)}.")
        # The job may have used a readout other than the model's default, with other thresholds.
        readout = table.record.model.readout if table.record else model.readout_name
        self._selective_classifier = model.bundle.load_selective_classifier(readout)
        self.bottleneck = self._selective_classifier.bottleneck
        self.thresholds = self._selective_classifier.thresholds
        self.classes = self.bottleneck.classifier.classes
        self._classes_by_normalized_name = {normalize_value(name): name for name in self.classes}
        self.corrections = CorrectionLog(table.path)
        self.below_threshold_rows = self._find_below_threshold_rows()
        self.statuses: list[Status] = table.statuses.copy()
        for row in self.below_threshold_rows:
            self.statuses[row] = "review"

    @classmethod
    def open(cls, results: Path, model: str | None = None, images: Path | None = None) -> Self:
        """Open `results`. `model` and `images` override the locations in the run record.

        Raises:
            LangCBMError: if a file cannot be read, or the model is not the one that scored.
        """
        table = ResultsTable(results, images)
        return cls(table, load_model(model) if model else _load_recorded_model(table))

    def reopen(self) -> Self:
        """Open the current results file, and load a model only if another one scored it."""
        table = ResultsTable(self.table.path, self.table.image_directory)
        is_same_model = (
            not table.record or table.record.model.content_hash == self.model.content_hash
        )
        return type(self)(table, self.model if is_same_model else _load_recorded_model(table))

    def get_case(self, row: int, history: tuple[CorrectionEntry, ...] | None = None) -> ReviewCase:
        """Return the case in `row`. `history` overrides its entries in the correction log."""
        key = self.table.case_keys[row]
        original = parse_result_row(self.table, row, self.bottleneck)
        if row in self.below_threshold_rows:
            original = self._selective_classifier.apply_intervention(
                original, {}, ood_override=False
            )
        history = self.corrections.get_history(key) if history is None else history
        review_state = ReviewState.from_history(history)
        reviewed_concepts = self._filter_valid_concepts(review_state.concepts)
        ood_override = review_state.ood_override and original.foreign
        revised = original
        if original.status != "failed" and (reviewed_concepts or ood_override):
            revised = self._selective_classifier.apply_intervention(
                original, reviewed_concepts, ood_override=ood_override
            )
        return ReviewCase(row, key, history, review_state, reviewed_concepts, original, revised)

    def get_case_id(self, row: int) -> str:
        """Return an id that stays the same when rows are added or reordered."""
        key = self.table.case_keys[row]
        return hash_text(*key, str(bisect_left(self.rows_by_key[key], row)))[:16]

    @cached_property
    def rows_by_case_id(self) -> dict[str, int]:
        return {self.get_case_id(row): row for row in range(len(self.table))}

    def get_row_index(self, case_id: str) -> int:
        if case_id not in self.rows_by_case_id:
            raise UnknownCaseError(
                f"This case is no longer in {self.table.path.name}: its image was changed or "
                "removed, and the images were scored again."
            )
        return self.rows_by_case_id[case_id]

    def normalize_label(self, label: str) -> str:
        """Return the class name that equals `label` after normalization, or else `label`."""
        return (
            label
            if label in self.classes
            else self._classes_by_normalized_name.get(normalize_value(label), label)
        )

    @cached_property
    def rows_by_key(self) -> dict[CaseKey, list[int]]:
        """The row indexes of each case. There are several if a manifest lists a file twice."""
        rows = defaultdict(list)
        for row, key in enumerate(self.table.case_keys):
            rows[key].append(row)
        return dict(rows)

    def list_warnings(self) -> list[str]:
        """Return a warning for each part of the correction log that cannot be displayed."""
        filename, review_states = self.corrections.path.name, self.corrections.get_review_states()
        warnings = []
        if absent_paths := [key.path for key in review_states if key not in self.rows_by_key]:
            warnings.append(
                f"{filename} keeps corrections of pictures that are not in these results, or have "
                f"changed since: {format_list(absent_paths, 3)}."
            )
        distinct_values = {
            pair
            for review_state in review_states.values()
            for pair in review_state.concepts.items()
        }
        if unknown_groups := {
            group
            for group, value in distinct_values
            if not self._filter_valid_concepts({group: value})
        }:
            warnings.append(
                f"{filename} keeps values that this model lacks, "
                f"for {format_list(sorted(unknown_groups))}."
            )
        if line_numbers := self.corrections.truncated_line_numbers:
            warnings.append(
                f"{filename} line {format_list(line_numbers)} was not written whole, "
                "and is left out."
            )
        return warnings

    def _find_below_threshold_rows(self) -> set[int]:
        """Find rows that are `scored` below the threshold, as in an edited file or old export."""
        minimum = self.thresholds.min_confidence
        low_cells = {
            cell
            for cell in set(self.table.iter_column("confidence"))
            if (confidence := parse_probability(cell)) is not None
            and (minimum is None or confidence < minimum - _CONFIDENCE_ROUNDING_ERROR)
        }
        return {
            row
            for row, cell in enumerate(self.table.iter_column("confidence"))
            if cell in low_cells and self.table.statuses[row] == "scored"
        }

    def _filter_valid_concepts(self, concepts: Annotation) -> Annotation:
        """Drop the groups and values that only the schema of an earlier model had."""
        valid_concepts = {}
        for group, value in concepts.items():
            with suppress(LangCBMError):
                valid_concepts[group] = self.schema.parse_value(group, value)
        return valid_concepts


def _load_recorded_model(table: ResultsTable) -> Model:
    if table.record is None:
        raise LangCBMError(
            f"{get_run_record_path(table.path).name} is not beside {table.path}. "
            "Put it there, or name the model that scored with --model."
        )
    try:
        return load_model(table.record.model.pinned)
    except LangCBMError as error:
        raise type(error)(f"{error} If the model has moved, name it with --model.") from error


def _verify_model_version(table: ResultsTable, model: Model) -> str:
    """Return the version name in `table`, after verifying that `model` scored it.

    Otherwise another model's labels would look like the effect of a correction.
    """
    content_hash, names = model.content_hash, {model.version}
    advice = "Name the one that scored with --model; a version's name can pass to another model."
    if table.record and table.record.model.content_hash != content_hash:
        raise LangCBMError(
            f"{table.path} was scored by {table.record.model}, and this is model "
            f"{model.version} ({content_hash[:12]}). {advice}"
        )
    cells = set(
        zip(table.iter_column("model_version"), table.iter_column("model_hash"), strict=True)
    )
    if other_hashes := {normalize_value(cell) for _, cell in cells} - {content_hash, ""}:
        prefixes = sorted(other_hash[:12] for other_hash in other_hashes)
        raise LangCBMError(
            f"{table.path} has rows of model_hash {format_list(prefixes)}, "
            f"and this is model {model.version} ({content_hash[:12]}). {advice}"
        )
    # Where the hash matches, the model may be registered under another name by now.
    names |= {version for version, hash_cell in cells if normalize_value(hash_cell)}
    names |= {content_hash[:12], *([table.record.model.version] if table.record else [])}
    names_by_normalized_name = {normalize_value(name): name for name in names}
    table_versions = {normalize_value(version) for version, _ in cells}
    if other_versions := table_versions - names_by_normalized_name.keys():
        raise LangCBMError(
            f"{table.path} has rows of model {format_list(map(repr, sorted(other_versions)))}, "
            f"and this is model {model.version}. Review each model's results with that model."
        )
    return names_by_normalized_name[min(table_versions)]


@contextmanager
def open_scored_file(table: ResultsTable, row: int) -> Iterator[ImageContent]:
    """Yield the file's content, which is reserved in the process-wide budget.

    Raises:
        UnreadableImageError: if the file cannot be read, now or when it was scored.
        StaleStateError: if it is no longer the file that was scored.
    """
    key = table.case_keys[row]
    if table.statuses[row] == "failed":
        raise UnreadableImageError(table.get_cell(row, "reason"))
    with open_source(table.get_image_path(key)) as content:
        if hash_source(content) != key.sha256:
            raise StaleStateError("This file has changed since the model read it. Score it again.")
        yield content


def render_png(content: ImageContent, decoder_version: DecoderVersion) -> bytes:
    """Decode `content` as the model does, and encode it as PNG without any metadata."""
    png = io.BytesIO()
    with open_image(content, decoder_version) as image:
        image.thumbnail((_MAX_PREVIEW_SIDE, _MAX_PREVIEW_SIDE))
        image.info.clear()
        # Over loopback, compressing a large image takes far longer than sending it.
        image.save(
            png, "PNG", compress_level=int(image.width * image.height < _MAX_COMPRESSED_PIXELS)
        )
    return png.getvalue()
