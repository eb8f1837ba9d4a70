"""Merge the cases confirmed in review, stored in data/confirmed, into the training examples.

`LeakageFilter` decides which cases may be trained on. `learn` applies it on import, and `prepare`
applies it again on every run.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from pydantic import AwareDatetime, Field

from langcbm.concepts.schema import Annotation, ConceptValue, Schema
from langcbm.data.examples import UNLABELLED, Example, PreparedDataset, filter_by_split
from langcbm.errors import LangCBMError, format_list
from langcbm.hashing import hash_text
from langcbm.images.decode import hash_image
from langcbm.images.source import UnreadableImageError
from langcbm.serialization import StrictModel
from langcbm.tables.normalization import normalize_value

CASES_DIRECTORY_NAME, CASES_FILENAME = "confirmed", "cases.json"
WITHDRAWALS_FILENAME = "withdrawn.json"
MISSING_PATIENT_REASON = "it has no patient id, so its patient may be in validation or test"


class StoredCase(StrictModel):
    """The values that reviewers confirmed for one file in one review. None is a prediction."""

    id: str
    """The id of its first entry in the corrections file, so independent of that file's path."""
    entries: int
    """Its entry count in the corrections file. A copy of that file with fewer is stale."""
    path: str
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    label: str | None
    concepts: dict[str, ConceptValue]
    patient: str | None
    """The result of `hash_patient_id`."""
    patient_typed: bool
    who: str
    when: AwareDatetime
    model_version: str

    @property
    def image_path(self) -> Path:
        """The image's copy, relative to the cases directory. No table cell matches this name."""
        return Path("images", f"case-{self.sha256}")


class StoredCases(StrictModel):
    """The content of cases.json."""

    format_version: Literal[1] = 1
    cases: tuple[StoredCase, ...] = ()

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        path = directory / CASES_FILENAME
        return cls.read_json(path) if path.exists() else cls()


class Withdrawals(StrictModel):
    """The content of withdrawn.json, which distinguishes withdrawn cases from lost ones."""

    format_version: Literal[1] = 1
    entries: dict[str, int] = Field(default_factory=dict)
    """By case id, the entry count in the corrections file at the last withdrawal."""

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        path = directory / WITHDRAWALS_FILENAME
        return cls.read_json(path) if path.exists() else cls()


def read_revisions(files: Mapping[str, Path]) -> dict[str, int]:
    """Return the entry count of every case, withdrawn or not, by id. `learn` never lowers one.

    `files` has the paths of `CASES_FILENAME` and `WITHDRAWALS_FILENAME` by name, if they exist.
    """
    revisions = {}
    if WITHDRAWALS_FILENAME in files:
        revisions.update(Withdrawals.read_json(files[WITHDRAWALS_FILENAME]).entries)
    if CASES_FILENAME in files:
        for case in StoredCases.read_json(files[CASES_FILENAME]).cases:
            revisions[case.id] = max(case.entries, revisions.get(case.id, 0))
    return revisions


def hash_patient_id(patient: str) -> str:
    """Hash a patient id for comparison, so that an id from a DICOM header is never stored.

    Leading zeros are ignored: spreadsheets drop them, and a missed match would cause leakage.
    """
    return hash_text("patient", normalize_value(patient).lstrip("0"))


@dataclass(frozen=True, slots=True)
class AcceptedAnnotation:
    """The confirmed values that match the project. `schema_mismatches` explains the others."""

    label: str | None
    concepts: Annotation
    schema_mismatches: Sequence[str]

    @property
    def is_empty(self) -> bool:
        return self.label is None and not self.concepts


class LeakageFilter:
    """Rejects cases that overlap the validation or test split, or do not match the schema.

    `examples` come from the project's data source. Each `patient` is from `hash_patient_id`.
    """

    def __init__(self, examples: Sequence[Example], schema: Schema) -> None:
        train = filter_by_split(examples, "train")
        held_out = [example for example in examples if example.split != "train"]
        self._schema = schema
        self._classes = {normalize_value(example.label): example.label for example in train}
        self._held_out_images = {example.pixel_hash: example.split for example in held_out}
        self._held_out_patients = {
            hash_patient_id(e.patient): e.split for e in held_out if e.patient
        }
        self._train_images = {example.pixel_hash for example in train}
        self._has_patient_ids = any(example.patient for example in examples)

    def find_leakage(self, pixel_hash: str, patient: str | None) -> str | None:
        """Return why training on the case would leak held-out data, or None if it would not."""
        if split := self._held_out_images.get(pixel_hash):
            return f"the same picture is in the {split} split"
        if patient in self._held_out_patients:
            return f"the same patient is in the {self._held_out_patients[patient]} split"
        return None

    def is_patient_missing(self, pixel_hash: str, patient: str | None) -> bool:
        """Whether a patient id is required but absent. An image already in train needs none."""
        return self._has_patient_ids and patient is None and pixel_hash not in self._train_images

    def filter_annotation(self, label: str | None, concepts: Annotation) -> AcceptedAnnotation:
        values, mismatches = {}, []
        for group, value in concepts.items():
            try:
                values[group] = self._schema.parse_value(group, value)
            except LangCBMError as error:
                mismatches.append(
                    f"concepts.yaml has changed since the review. {error}".rstrip(".")
                )
        class_name = None if label is None else self._classes.get(normalize_value(label))
        if label is not None and class_name is None:
            mismatches.append(
                f"{label!r} is not a class. Classes: {format_list(self._classes.values())}"
            )
        return AcceptedAnnotation(class_name, values, mismatches)


def merge_confirmed_cases(
    source: PreparedDataset, schema: Schema, directory: Path
) -> PreparedDataset:
    """Apply and append the cases in `directory`. Only training rows change, and none moves."""
    cases = sorted(
        StoredCases.from_directory(directory).cases, key=lambda case: (case.when, case.id)
    )
    if not cases:
        return source
    leakage_filter = LeakageFilter(source.examples, schema)
    notes: dict[str, list[str]] = defaultdict(list)
    cases_by_hash: dict[str, list[StoredCase]] = defaultdict(list)
    # Rehash on every run, like the source's images, because a decoder may have changed.
    with ThreadPoolExecutor() as pool:
        pixel_hashes = list(
            pool.map(_hash_stored_image, (directory / case.image_path for case in cases))
        )
    for case, pixel_hash in zip(cases, pixel_hashes, strict=True):
        if reason := leakage_filter.find_leakage(pixel_hash, case.patient):
            notes[f"Not trained on, since {reason}"].append(_format_case_name(case))
        elif leakage_filter.is_patient_missing(pixel_hash, case.patient):
            notes[f"Not trained on, since {MISSING_PATIENT_REASON}"].append(_format_case_name(case))
        else:
            cases_by_hash[pixel_hash].append(case)

    accepted_by_hash: dict[str | None, AcceptedAnnotation] = {}
    for pixel_hash, image_cases in cases_by_hash.items():
        accepted = leakage_filter.filter_annotation(*_merge_latest_values(image_cases))
        for mismatch in accepted.schema_mismatches:
            note = f"{mismatch}. That part of {directory / CASES_FILENAME} is not used"
            notes[note].append(_format_case_name(image_cases[0]))
        if not accepted.is_empty:
            accepted_by_hash[pixel_hash] = accepted
    source_hashes = {example.pixel_hash for example in source.examples}
    rows = [_apply_annotation(e, accepted_by_hash.get(e.pixel_hash)) for e in source.examples]
    added = [
        _apply_annotation(
            _create_empty_example(image_cases[0], pixel_hash, directory),
            accepted_by_hash[pixel_hash],
        )
        for pixel_hash, image_cases in cases_by_hash.items()
        if pixel_hash in accepted_by_hash and pixel_hash not in source_hashes
    ]
    summary = (
        f"Confirmed cases add {len(added):,} training images, "
        f"and apply to {sum(row.confirmed for row in rows):,} training rows."
    )
    case_notes = [f"{note}: {format_list(names, 5)}." for note, names in notes.items()]
    return PreparedDataset(rows + added, [*source.notes, *case_notes, summary])


def _merge_latest_values(cases: Sequence[StoredCase]) -> tuple[str | None, Annotation]:
    """Return the last label and the last value of each group. `cases` is sorted oldest first."""
    label = next((case.label for case in reversed(cases) if case.label), None)
    return label, {group: value for case in cases for group, value in case.concepts.items()}


def _apply_annotation(example: Example, accepted: AcceptedAnnotation | None) -> Example:
    if accepted is None:
        return example
    annotation = {**example.annotation, **accepted.concepts}
    label = accepted.label or example.label
    return replace(example, label=label, annotation=annotation, confirmed=True)


def _create_empty_example(case: StoredCase, pixel_hash: str, directory: Path) -> Example:
    return Example(
        _format_case_name(case),
        (directory / case.image_path).as_posix(),
        pixel_hash,
        UNLABELLED,
        "train",
        {},
    )


def _format_case_name(case: StoredCase) -> str:
    """Name `case` by its hash: its path may identify a patient, and would appear in reports."""
    return f"confirmed case {case.sha256[:12]}"


def _hash_stored_image(file: Path) -> str:
    try:
        return hash_image(file)
    except UnreadableImageError as error:
        raise LangCBMError(f"{file}: {error}. Restore it with `dvc checkout`.") from error
