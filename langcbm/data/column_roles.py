"""Infer what each column of a user's table is, from its name and its values.

A column has a role (image, label, split or patient), is metadata, or is a concept group.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from langcbm.data.image_directory import ImageDirectory
from langcbm.data.rows import SPLIT_ALIASES, ColumnRoles
from langcbm.errors import LangCBMError, format_list
from langcbm.images.source import IMAGE_EXTENSIONS
from langcbm.tables.normalization import (
    NO_VALUES,
    NONE_VALUES,
    YES_VALUES,
    find_canonical_values,
    normalize_column_name,
    normalize_value,
    split_cell,
)
from langcbm.tables.sheet import Sheet

_LABEL_COLUMN_NAMES = (
    "label",
    "class",
    "diagnosis",
    "dx",
    "target",
    "category",
    "cell_type",
    "species",
)
"""In order of preference."""
_IMAGE_WORDS = frozenset({"image", "img", "picture", "photo", "derm"})
_FILE_WORDS = frozenset({"path", "file", "filename", "filepath"})
ID_WORDS = frozenset({"id", "uid", "uuid", "no", "nr", "num", "number", "code"})
PATIENT_WORDS = ("patient", "subject", "participant", "donor", "mrn", "pid")
_SPECIMEN_WORDS = ("lesion", "case", "slide", "specimen", "study")

_METADATA_NAME_PATTERNS = {
    "an id": r"\b(id|uid|uuid|mrn|name)\b|\b(code|idx)$|^(index|row|no|nr|unnamed .*)$",
    "free text": r"\b(notes?|comments?|remarks?)\b",
    "a verdict, like the label": (
        r"\b(label|diagnosis|diagnostic|dx|icd\d*|benign|malignant|malignancy|outcome|prognosis)\b"
        r"|^(class|target|category)\b|\b(point|total|risk) score\b"
    ),
    "not something that an image shows": (
        r"\b(sex|gender|age|dob|ethnicity|race|smok\w+|history|bmi|site|locali[sz]ation"
        r"|management|treatment|therapy|medication|biopsy|follow ?up|survival|palpable|elevation"
        r"|date|time|timestamp|year|hospital|clinic|institution|ward|country|scanner|camera|device"
        r"|batch|fold|split|source|annotator|annotated|rater|reader|reviewer|doctor|physician"
        r"|confidence|difficulty|consent|licen[cs]e|attribution)\b"
        r"|^((body|anatom\w*|lesion) )?(location|region|part)$|^(cent(er|re)|side|laterality)$"
    ),
}
_MAX_GROUP_VALUES = 30
_MAX_ORDINAL_LEVELS = 6
"""A numeric column with more distinct values is continuous, not ordinal."""
MISSING_VALUE_MARKERS = frozenset({"na", "n/a", "#n/a", "nan", "null", "unknown", "?", "-"})
_NUMBER_PATTERN = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?( ?(%|[cmµu]m))?")
_DATE_PATTERN = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{2,4}|\d{1,2}:\d\d:\d\d")


def infer_column_roles(
    sheet: Sheet, images: ImageDirectory, image_column: str | None, label_column: str | None
) -> ColumnRoles:
    """Infer each role's column. `image_column` and `label_column` are the user's overrides."""
    label_column = (
        sheet.find_column(label_column, "the label") if label_column else _find_label_column(sheet)
    )
    candidates = [header for header in sheet.columns if header != label_column]
    image_column = (
        sheet.find_column(image_column, "the image")
        if image_column
        else _find_image_column(sheet, candidates, images)
    )
    candidates = [header for header in candidates if header != image_column]
    return ColumnRoles(
        image=image_column,
        label=label_column,
        split=find_split_column(sheet, candidates),
        patient=find_patient_column(sheet, candidates),
    )


def _find_label_column(sheet: Sheet) -> str:
    names = {"_".join(tokenize_column_name(header)): header for header in sheet.columns}
    for name in _LABEL_COLUMN_NAMES:
        if name in names:
            return names[name]
    candidates = [
        h for h in sheet.columns if {"label", "class", "diagnosis"} & set(tokenize_column_name(h))
    ]
    if len(candidates) != 1:
        raise LangCBMError(
            f"Which column of {sheet.filename} holds the label? Give --label-column with one of: "
            f"{format_list(sheet.columns, 60)}."
        )
    return candidates[0]


def _find_image_column(sheet: Sheet, candidates: list[str], images: ImageDirectory) -> str:
    """Return the column that matches the most image files. Its name breaks near ties."""
    matches_by_column = {
        h: [images.find_matches(cell) for cell in set(sheet.columns[h])] for h in candidates
    }
    files = {h: {file for matches in matches_by_column[h] for file in matches} for h in candidates}
    max_file_count = max(map(len, files.values()))
    top_columns = [header for header in candidates if 2 * len(files[header]) >= max_file_count]

    def score_name(header: str) -> tuple[bool, bool]:
        name = set(tokenize_column_name(header))
        return bool(name & _IMAGE_WORDS), bool(name & _FILE_WORDS)

    best = max(top_columns, key=score_name)
    tied_columns = [
        h for h in top_columns if score_name(h) == score_name(best) and files[h] != files[best]
    ]
    if tied_columns or not (max_file_count or any(score_name(best))):
        raise LangCBMError(
            f"Which column of {sheet.filename} names the images in {images.root}? "
            f"Give --image-column with one of: {format_list(top_columns, 60)}. "
            "If they are in another directory, give --data."
        )
    # A bare name and a path may match the same files; prefer the path, which is unambiguous.
    equivalent_columns = [
        header for header in top_columns if max_file_count and files[header] == files[best]
    ]
    return max(
        equivalent_columns, key=lambda header: len("".join(sheet.columns[header])), default=best
    )


def find_split_column(sheet: Sheet, candidates: list[str]) -> str | None:
    for header in candidates:
        values = [normalize_value(cell) for cell in sheet.columns[header] if cell]
        # A majority suffices, so that a misspelled cell raises an error in `init` later
        # instead of hiding the column.
        alias_count = sum(value in SPLIT_ALIASES for value in values)
        if tokenize_column_name(header) == ["split"] or 2 * alias_count > len(values):
            return header
    return None


def find_patient_column(sheet: Sheet, candidates: list[str]) -> str | None:
    for unit in (*PATIENT_WORDS, *_SPECIMEN_WORDS):
        # A column named just `lesion` may describe the lesion rather than identify it.
        bare_names = [unit] if unit in PATIENT_WORDS else []
        names = {*bare_names, *(unit + word for word in (*ID_WORDS, "name"))}
        for header in candidates:
            if "".join(tokenize_column_name(header)) in names and any(sheet.columns[header]):
                return header
    return None


def tokenize_column_name(header: str) -> list[str]:
    """Split `header` into lowercase words: `PatientID` gives `patient` and `id`."""
    return normalize_column_name(re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", header)).split("_")


def detect_metadata_by_name(header: str) -> str | None:
    """Return why the name `header` indicates metadata, or None if it does not."""
    name = " ".join(tokenize_column_name(header))
    return next(
        (reason for reason, pattern in _METADATA_NAME_PATTERNS.items() if re.search(pattern, name)),
        None,
    )


def detect_metadata_by_values(cells: Sequence[str]) -> str | None:
    """Return why `cells` cannot be the values of a concept group, or None if they can."""
    nonblank_values = [normalize_value(cell) for cell in cells if cell]
    distinct = set(nonblank_values) - MISSING_VALUE_MARKERS
    if len(distinct) < 2:
        return "the same in every row that has it" if distinct else "empty"
    if any(PurePath(value).suffix in IMAGE_EXTENSIONS or "://" in value for value in distinct):
        return "a path"
    if all(_DATE_PATTERN.match(value) for value in distinct):
        return "a date"
    if all(_NUMBER_PATTERN.fullmatch(value) for value in distinct) and (
        len(distinct) > _MAX_ORDINAL_LEVELS
        or not all(value.lstrip("+-").isdigit() for value in distinct)
    ):
        return "a continuous number"
    values = infer_any_of_values(cells) or distinct
    if any(len(value.split()) > 6 for value in values):
        return "free text"
    if (
        len(values) > min(_MAX_GROUP_VALUES, max(0.6 * len(nonblank_values), 4))
        or len(values) == len(nonblank_values) > 2
    ):
        return "an id or free text, since its values hardly repeat"
    return None


def infer_yes_no_values(cells: Sequence[str]) -> tuple[str, str] | None:
    """Return the most frequent forms of yes and no, or None if `cells` has other values."""
    canonical_values = find_canonical_values(cells)
    yes, no = (
        [text for key, text in canonical_values.items() if key in accepted_values]
        for accepted_values in (YES_VALUES, NO_VALUES)
    )
    return (yes[0], no[0]) if yes and no and len(yes) + len(no) == len(canonical_values) else None


def infer_any_of_values(cells: Sequence[str]) -> list[str]:
    """Return the list items if `cells` contains lists, and an empty list otherwise."""
    lists = {frozenset(map(normalize_value, split_cell(cell))) for cell in set(cells)}
    # `round, smooth` is a single value unless its parts also occur in other combinations.
    occurrence_counts = Counter(part for parts in lists for part in parts)
    if not any(len(parts) > 1 and occurrence_counts[part] > 1 for parts in lists for part in parts):
        return []
    parts = (
        part
        for cell in cells
        if normalize_value(cell) not in NONE_VALUES
        for part in split_cell(cell)
    )
    return sorted(find_canonical_values(parts).values())


def measure_label_leakage(cells: Sequence[str], labels: Sequence[str]) -> float | None:
    """Return the accuracy of predicting `labels` from `cells` alone, if it indicates leakage.

    Return None unless the column removes at least 70% of the majority baseline's errors.
    """
    by_value: dict[str, Counter[str]] = defaultdict(Counter)
    for cell, label in zip(cells, labels, strict=True):
        if cell:
            by_value[normalize_value(cell)][normalize_value(label)] += 1
    label_counts = sum(by_value.values(), Counter[str]())
    correct_count = sum(max(counts.values()) for counts in by_value.values())
    majority_count = max(label_counts.values(), default=0)
    # Each distinct value fits one row trivially. Subtract that, or id columns would be flagged.
    gain = correct_count - majority_count - (len(by_value) - 1)
    max_gain = label_counts.total() - majority_count
    return correct_count / label_counts.total() if max_gain and gain >= 0.7 * max_gain else None
