"""Animals with Attributes 2 (Xian et al. 2019), whose attributes describe classes, not images."""

import io
import re
from collections.abc import Collection
from pathlib import Path

from ruamel.yaml import YAML

from langcbm.data.downloads.download import (
    DownloadedDataset,
    DownloadEntry,
    parse_flag,
    read_binary_matrix,
    read_id_mapping,
    require_path,
)
from langcbm.data.image_directory import ImageDirectory
from langcbm.errors import LangCBMError, format_list
from langcbm.tables.sheet import read_grids

_AWA2_IMAGE_COUNT = 37_322

_ADVICE = "Give --data the directory that AwA2-data.zip was unpacked into."


def read_awa2(
    directory: Path, schema_path: Path, attribute_list_path: Path | None
) -> DownloadedDataset:
    """Read the download, with the attributes in `attribute_list_path`, or all if it is None."""
    matrix_file = require_path(directory, "predicate-matrix-binary.txt", _ADVICE)
    classes, attributes = (
        read_id_mapping(require_path(matrix_file.parent, name, _ADVICE), str, "a name")
        for name in ("classes.txt", "predicates.txt")
    )
    matrix = read_binary_matrix(matrix_file, len(attributes), parse_flag)
    if unknown := [name for class_id, name in classes.items() if class_id not in matrix]:
        raise LangCBMError(f"{matrix_file} has no row for {format_list(unknown)}.")
    selected_attributes = (
        _read_attribute_list(attribute_list_path, attributes.values())
        if attribute_list_path
        else set(attributes.values())
    )
    image_directory = require_path(directory, "JPEGImages", _ADVICE)

    entries, empty_classes = [], []
    for class_id, name in classes.items():
        annotation = {
            attribute: "yes" if column in matrix[class_id] else "no"
            for column, attribute in attributes.items()
            if attribute in selected_attributes
        }
        label, files = name.replace("+", " "), sorted((image_directory / name).glob("[!.]*.jpg"))
        entries += [DownloadEntry(f"{name}/{file.name}", label, annotation) for file in files]
        empty_classes += [] if files else [label]
    if not entries:
        raise LangCBMError(f"{image_directory} holds no image such as antelope/antelope_10001.jpg.")

    notes = [
        f"Each image has its class's values for {len(selected_attributes)} "
        f"of {len(attributes)} attributes."
    ]
    if len(entries) < _AWA2_IMAGE_COUNT:
        notes.append(
            f"The download is partial: it has {len(entries):,} of {_AWA2_IMAGE_COUNT:,} images."
        )
    if empty_classes:
        notes.append(
            f"{len(empty_classes)} of {len(classes)} classes have no image, and are left out "
            f"({format_list(empty_classes, 3)})."
        )
    return DownloadedDataset(
        entries,
        ImageDirectory(image_directory),
        _filter_schema_groups(schema_path, selected_attributes),
        notes,
    )


def _read_attribute_list(file: Path, attributes: Collection[str]) -> set[str]:
    """Read names separated by newlines, spaces or commas. Ids from predicates.txt are ignored."""
    text = " ".join(cell for grid in read_grids(file).values() for row in grid for cell in row)
    names = set(re.findall(r"[^\W\d]\w*", text.casefold()))
    if unknown := sorted(names - set(attributes)):
        raise LangCBMError(
            f"{file} names {format_list(unknown)}, which AwA2 lacks. "
            f"Its attributes are: {format_list(attributes, 85)}."
        )
    if not names:
        raise LangCBMError(f"{file} names no attribute. List names from predicates.txt.")
    return names


def _filter_schema_groups(schema_path: Path, selected_attributes: Collection[str]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1000
    content = yaml.load(schema_path)
    for group in content["groups"].keys() - selected_attributes:
        del content["groups"][group]
    yaml.dump(content, text)
    return text.getvalue()
