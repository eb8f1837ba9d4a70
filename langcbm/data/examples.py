"""The prepared examples, which every data source produces, and their Parquet file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import pyarrow as pa
import pyarrow.parquet as pq

from langcbm.concepts.schema import Annotation
from langcbm.hashing import hash_text

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)

UNLABELLED = ""
"""The label of a reviewed image for which only concepts were confirmed."""

_CONCEPT_PREFIX, _METADATA_PREFIX = "concept.", "metadata."


@dataclass(frozen=True, slots=True)
class Example:
    """One annotated image.

    Attributes:
        id: The unique name of the row in messages, such as `labels.csv row 12`.
        image: The image's path, relative to the project.
        pixel_hash: The hash of the decoded pixels, or None if the file could not be read.
        patient: The patient or lesion that must not occur in two splits, if known.
        confirmed: Whether it was confirmed in a review. Training subsets always include these.
    """

    id: str
    image: str
    pixel_hash: str | None
    label: str
    split: Split
    annotation: Annotation
    patient: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    confirmed: bool = False


@dataclass(frozen=True, slots=True)
class PreparedDataset:
    examples: list[Example]
    notes: list[str]
    """Messages for the user about dropped rows and other decisions."""


def filter_by_split(examples: Sequence[Example], split: Split) -> list[Example]:
    return [example for example in examples if example.split == split]


def filter_labelled(examples: Sequence[Example]) -> list[Example]:
    return [example for example in examples if example.label != UNLABELLED]


def hash_examples(examples: Sequence[Example]) -> str:
    """Hash the pixels, annotations, labels and splits, independent of row order and paths."""
    rows = ((e.pixel_hash, e.label, e.split, sorted(e.annotation.items())) for e in examples)
    return hash_text(*sorted(map(repr, rows)))


def write_examples(examples: Sequence[Example], path: Path) -> None:
    columns: dict[str, list[Any]] = {
        name: [getattr(example, name) for example in examples]
        for name in ("id", "image", "pixel_hash", "label", "split", "patient", "confirmed")
    }
    for group in dict.fromkeys(group for example in examples for group in example.annotation):
        columns[_CONCEPT_PREFIX + group] = [example.annotation.get(group) for example in examples]
    for name in dict.fromkeys(name for example in examples for name in example.metadata):
        columns[_METADATA_PREFIX + name] = [example.metadata.get(name) for example in examples]
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata={"format_version": "1"}), path)


def read_examples(path: Path, *, include_unlabelled: bool = False) -> list[Example]:
    """Read the file. `include_unlabelled` adds the examples that only the VLM can train on."""
    examples = [
        Example(
            **{name: value for name, value in row.items() if "." not in name},
            annotation=_select_prefixed_cells(row, _CONCEPT_PREFIX),
            metadata=_select_prefixed_cells(row, _METADATA_PREFIX),
        )
        for row in pq.read_table(path).to_pylist()
    ]
    return examples if include_unlabelled else filter_labelled(examples)


def _select_prefixed_cells(row: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {
        name.removeprefix(prefix): tuple(value) if isinstance(value, list) else value
        for name, value in row.items()
        if name.startswith(prefix) and value is not None
    }
