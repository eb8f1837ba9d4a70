"""Parse a table into validated source rows, with hashed images but no assigned split."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from langcbm.concepts.schema import Annotation, ConceptValue, Group, Schema
from langcbm.data.examples import Example, Split
from langcbm.data.image_directory import ImageDirectory
from langcbm.errors import LangCBMError, format_list
from langcbm.images.decode import hash_image
from langcbm.images.source import UnreadableImageError
from langcbm.serialization import StrictModel
from langcbm.tables.formulas import unescape_formula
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

SPLIT_ALIASES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class ColumnRoles(StrictModel):
    """The columns that are not concepts or metadata."""

    image: str
    label: str
    split: str | None = None
    patient: str | None = None


@dataclass(frozen=True, slots=True)
class SourceRow:
    """An `Example` before split assignment. `requested_split` is from the table, if any."""

    id: str
    image: str
    pixel_hash: str | None
    label: str
    requested_split: Split | None = None
    patient: str | None = None
    annotation: Annotation = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)

    def to_example(self, split: Split) -> Example:
        return Example(
            id=self.id,
            image=self.image,
            pixel_hash=self.pixel_hash,
            label=self.label,
            split=split,
            annotation=self.annotation,
            patient=self.patient,
            metadata=self.metadata,
        )


def read_rows(
    sheet: Sheet, columns: ColumnRoles, schema: Schema, images: ImageDirectory
) -> list[SourceRow]:
    """Validate every cell, then hash the images. All remaining columns become metadata."""
    role_columns = {role: sheet.find_column(name, f"the {role}") for role, name in columns if name}
    for role in ("image", "label"):
        if blank_indices := [
            index for index, cell in enumerate(sheet.columns[role_columns[role]]) if not cell
        ]:
            raise LangCBMError(
                f"{sheet.format_row_ids(blank_indices)}, column `{role_columns[role]}`: "
                f"the {role} is blank. Fill it in, or delete the row."
            )
    labels, patients = (
        _read_canonical_values(sheet, role_columns.get(role)) for role in ("label", "patient")
    )
    splits = read_requested_splits(sheet, role_columns.get("split"))
    annotations = read_annotations(sheet, schema)
    used_columns = {
        normalize_column_name(name) for name in (*role_columns.values(), *schema.groups)
    }
    metadata = {
        name: row
        for name, row in sheet.columns.items()
        if normalize_column_name(name) not in used_columns
    }
    files = images.resolve_column(sheet, role_columns["image"])
    with ThreadPoolExecutor() as pool:
        hashes = list(pool.map(_try_hash_image, files))
    return [
        SourceRow(
            id=sheet.format_row_id(index),
            image=(files[index] or images.root / cell.replace("\\", "/").lstrip("/")).as_posix(),
            pixel_hash=hashes[index],
            label=labels[index],
            requested_split=splits[index],
            patient=patients[index] or None,
            annotation=annotations[index],
            metadata={name: cells[index] for name, cells in metadata.items() if cells[index]},
        )
        for index, cell in enumerate(sheet.columns[role_columns["image"]])
    ]


def read_annotations(sheet: Sheet, schema: Schema) -> list[Annotation]:
    """Return one annotation for each row. A blank cell is unknown, and its group is omitted."""
    annotations: list[dict[str, ConceptValue]] = [{} for _ in sheet.row_numbers]
    errors = []
    for name, group in schema.groups.items():
        header = sheet.find_column(name, "the group of that name in concepts.yaml")
        cells = sheet.columns[header]
        parsed_values = {cell: _parse_cell(cell, group) for cell in dict.fromkeys(cells) if cell}
        for annotation, cell in zip(annotations, cells, strict=True):
            if (parsed_value := parsed_values.get(cell)) is not None:
                annotation[name] = parsed_value
        allowed = format_list(group.values, 40) + (
            ", or none alone" if group.is_multi_label else ""
        )
        for invalid_cell in [
            cell for cell, parsed_value in parsed_values.items() if parsed_value is None
        ][:5]:
            rows = sheet.format_row_ids(
                [index for index, cell in enumerate(cells) if cell == invalid_cell]
            )
            errors.append(f"{rows}, column `{header}`: {invalid_cell!r} is not among: {allowed}.")
    if errors:
        advice = "Correct the cell, leave it blank if unknown, or add the value to concepts.yaml."
        raise LangCBMError("\n".join([*errors, advice]))
    return list(annotations)


def _parse_cell(cell: str, group: Group) -> ConceptValue | None:
    value = _match_value(cell, group)
    if not group.is_multi_label:
        return value
    if value is not None:
        return (value,)
    if normalize_value(cell) in NONE_VALUES:
        return ()
    matched_values = {_match_value(part, group) for part in split_cell(cell)}
    if not matched_values or None in matched_values:
        return None
    return tuple(value for value in group.values if value in matched_values)


def _match_value(text: str, group: Group) -> str | None:
    if text in group.values:
        return text
    key = normalize_value(text)
    if matches := [
        value for value in group.values if normalize_value(unescape_formula(value)) == key
    ]:
        return matches[0] if len(matches) == 1 else None
    if group.kind == "yes-no":
        # Match by the value's text, not its index: a schema may use `0` as its yes.
        for accepted_values in (YES_VALUES, NO_VALUES):
            if key in accepted_values:
                return next(
                    (value for value in group.values if normalize_value(value) in accepted_values),
                    None,
                )
    return None


def _read_canonical_values(sheet: Sheet, header: str | None) -> list[str]:
    cells = sheet.columns[header] if header else [""] * len(sheet.row_numbers)
    canonical_values = find_canonical_values(cells)
    return [canonical_values.get(normalize_value(cell), "") for cell in cells]


def read_requested_splits(sheet: Sheet, header: str | None) -> list[Split | None]:
    cells = _read_canonical_values(sheet, header)
    if invalid_cell := next(
        (cell for cell in cells if cell and normalize_value(cell) not in SPLIT_ALIASES), None
    ):
        rows = sheet.format_row_ids(
            [index for index, cell in enumerate(cells) if cell == invalid_cell]
        )
        raise LangCBMError(
            f"{rows}, column `{header}`: {invalid_cell!r} is not among: "
            f"{format_list(SPLIT_ALIASES)}. Leave a cell blank to have its split chosen."
        )
    return [SPLIT_ALIASES.get(normalize_value(cell)) for cell in cells]


def _try_hash_image(file: Path | None) -> str | None:
    try:
        return hash_image(file) if file else None
    except UnreadableImageError:
        return None  # the data checks report all such rows together, with the reason
