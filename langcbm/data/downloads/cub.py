"""CUB-200-2011 (Wah et al. 2011), with the class-level concepts of Koh et al. (ICML 2020).

Splits and concepts come from the pickles that Koh et al. publish, if present, and otherwise from
CUB's annotations. The pickles are read without executing code.
"""

import pickle
from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from langcbm.concepts.schema import Annotation
from langcbm.data.downloads.download import (
    DownloadedDataset,
    DownloadEntry,
    find_path,
    parse_flag,
    parse_lines,
    read_binary_matrix,
    read_id_mapping,
    require_path,
)
from langcbm.data.examples import Split
from langcbm.data.image_directory import ImageDirectory
from langcbm.errors import LangCBMError, format_list

CUB_ATTRIBUTE_COUNT = 312
CUB_ATTRIBUTE_IDS = {
    "bill_shape": {"dagger": 2, "hooked_seabird": 5, "all-purpose": 7, "cone": 8},
    "wing_color": {"brown": 11, "grey": 15, "yellow": 16, "black": 21, "white": 22, "buff": 24},
    "upperparts_color": {
        "brown": 26,
        "grey": 30,
        "yellow": 31,
        "black": 36,
        "white": 37,
        "buff": 39,
    },
    "underparts_color": {
        "brown": 41,
        "grey": 45,
        "yellow": 46,
        "black": 51,
        "white": 52,
        "buff": 54,
    },
    "breast_pattern": {"solid": 55, "striped": 57, "multi-colored": 58},
    "back_color": {"brown": 60, "grey": 64, "yellow": 65, "black": 70, "white": 71, "buff": 73},
    "tail_shape": {"notched_tail": 76},
    "upper_tail_color": {"brown": 81, "grey": 85, "black": 91, "white": 92, "buff": 94},
    "head_pattern": {"eyebrow": 100, "plain": 102},
    "breast_color": {
        "brown": 107,
        "grey": 111,
        "yellow": 112,
        "black": 117,
        "white": 118,
        "buff": 120,
    },
    "throat_color": {"grey": 126, "yellow": 127, "black": 132, "white": 133, "buff": 135},
    "eye_color": {"black": 146},
    "bill_length": {"about_the_same_as_head": 150, "shorter_than_head": 152},
    "forehead_color": {
        "blue": 153,
        "brown": 154,
        "grey": 158,
        "yellow": 159,
        "black": 164,
        "white": 165,
    },
    "under_tail_color": {"brown": 169, "grey": 173, "black": 179, "white": 180, "buff": 182},
    "nape_color": {
        "brown": 184,
        "grey": 188,
        "yellow": 189,
        "black": 194,
        "white": 195,
        "buff": 197,
    },
    "belly_color": {
        "brown": 199,
        "grey": 203,
        "yellow": 204,
        "black": 209,
        "white": 210,
        "buff": 212,
    },
    "wing_shape": {"rounded-wings": 213, "pointed-wings": 214},
    "size": {"small_(5_-_9_in)": 219, "medium_(9_-_16_in)": 221, "very_small_(3_-_5_in)": 222},
    "shape": {"duck-like": 226, "perching-like": 236},
    "back_pattern": {"solid": 237, "striped": 239, "multi-colored": 240},
    "tail_pattern": {"solid": 241, "striped": 243, "multi-colored": 244},
    "belly_pattern": {"solid": 245},
    "primary_color": {
        "brown": 250,
        "grey": 254,
        "yellow": 255,
        "black": 260,
        "white": 261,
        "buff": 263,
    },
    "leg_color": {"grey": 269, "black": 275, "buff": 278},
    "bill_color": {"grey": 284, "black": 290, "buff": 293},
    "crown_color": {
        "blue": 294,
        "brown": 295,
        "grey": 299,
        "yellow": 300,
        "black": 305,
        "white": 306,
    },
    "wing_pattern": {"solid": 309, "spotted": 310, "striped": 311, "multi-colored": 312},
}
"""The 112 attributes that Koh et al. keep, with their ids in the download.

The list is pinned because their selection rule gives a different list on a different split.
"""
KOH_ATTRIBUTE_IDS = sorted(
    attribute_id for values in CUB_ATTRIBUTE_IDS.values() for attribute_id in values.values()
)
KOH_PICKLE_FILENAMES: dict[Split, str] = {
    "train": "train.pkl",
    "validation": "val.pkl",
    "test": "test.pkl",
}
_CUB_IMAGE_ATTRIBUTES_FILENAME = "image_attribute_labels.txt"
_CUB_CLASS_ATTRIBUTES_FILENAME = "class_attribute_labels_continuous.txt"
_NOT_VISIBLE_CERTAINTY = 1
_ADVICE = "Give --data the directory that CUB_200_2011.tgz was unpacked into."


def read_cub(directory: Path, schema_path: Path) -> DownloadedDataset:
    pickle_path = find_path(directory, "class_attr_data_10/*.pkl") or find_path(
        directory, KOH_PICKLE_FILENAMES["train"]
    )
    entries, note = (
        _read_pickles(pickle_path.parent) if pickle_path else _read_cub_annotations(directory)
    )
    return DownloadedDataset(
        entries, ImageDirectory(directory), schema_path.read_text(encoding="utf-8"), [note]
    )


def _read_pickles(directory: Path) -> tuple[list[DownloadEntry], str]:
    if missing := [
        name for name in KOH_PICKLE_FILENAMES.values() if not (directory / name).is_file()
    ]:
        raise LangCBMError(
            f"{directory} lacks {format_list(missing)}. "
            "The splits of Koh et al. need all three files. "
            "Add them, or remove the others to use CUB's annotations."
        )
    entries = [
        _build_entry(record.img_path, _build_annotation(record.present_attribute_ids), split)
        for split, name in KOH_PICKLE_FILENAMES.items()
        for record in _read_koh_records(directory / name)
    ]
    filenames = format_list(KOH_PICKLE_FILENAMES.values())
    return entries, f"Concepts and splits are those of Koh et al., from {filenames}."


def _read_cub_annotations(directory: Path) -> tuple[list[DownloadEntry], str]:
    def require_file(name: str) -> Path:
        return require_path(directory, name, _ADVICE)

    images = read_id_mapping(require_file("images.txt"), str, "a path")
    classes = read_id_mapping(require_file("image_class_labels.txt"), int, "a class's id")
    is_train = read_id_mapping(require_file("train_test_split.txt"), parse_flag, "0 or 1")
    if unlisted_images := sorted(images.keys() - (classes.keys() & is_train.keys())):
        raise LangCBMError(
            f"image_class_labels.txt or train_test_split.txt in {directory} has no line for the "
            f"images {format_list(unlisted_images)}. {_ADVICE}"
        )
    if source := find_path(directory, _CUB_IMAGE_ATTRIBUTES_FILENAME):
        present = _compute_majority_attributes(
            source, {image: classes[image] for image in images if is_train[image]}
        )
        rule = f"the majority of its training images in {_CUB_IMAGE_ATTRIBUTES_FILENAME}"
    else:
        source = require_file(_CUB_CLASS_ATTRIBUTES_FILENAME)
        present = read_binary_matrix(
            source, CUB_ATTRIBUTE_COUNT, lambda percent: float(percent) >= 50
        )
        rule = (
            f"those at 50% or more in {_CUB_CLASS_ATTRIBUTES_FILENAME}, "
            f"since there is no {_CUB_IMAGE_ATTRIBUTES_FILENAME}"
        )
    if unknown := sorted({classes[image] for image in images if is_train[image]} - present.keys()):
        raise LangCBMError(f"{source} has no attributes of the classes {format_list(unknown)}.")
    annotations = {
        class_id: _build_annotation(attributes) for class_id, attributes in present.items()
    }
    entries = [
        _build_entry(
            path, annotations.get(classes[image], {}), "train" if is_train[image] else "test"
        )
        for image, path in images.items()
    ]
    return entries, f"There is no train.pkl of Koh et al. A class's concepts are {rule}."


def _compute_majority_attributes(
    file: Path, class_by_image: Mapping[int, int]
) -> dict[int, set[int]]:
    """Return each class's attributes by majority vote of the images in `class_by_image`.

    As in Koh et al., a "no" for a part that is not visible is ignored, and a tie counts as yes.
    """

    def parse_vote(fields: list[str]) -> tuple[int, int, bool, int]:
        image, attribute, present, certainty = fields[:4]  # a few lines have a sixth field
        return int(image), int(attribute), parse_flag(present), int(certainty)

    vote_margins: defaultdict[int, Counter[int]] = defaultdict(Counter)
    expected_format = "an image's id, an attribute's id, 0 or 1, and a certainty"
    for image, attribute, present, certainty in parse_lines(file, parse_vote, expected_format):
        if image in class_by_image and (present or certainty != _NOT_VISIBLE_CERTAINTY):
            vote_margins[class_by_image[image]][attribute] += 1 if present else -1
    return {
        class_id: {a for a in KOH_ATTRIBUTE_IDS if votes[a] >= 0}
        for class_id, votes in vote_margins.items()
    }


def _build_entry(path: str, annotation: Annotation, split: Split) -> DownloadEntry:
    file = PureWindowsPath(path)  # accepts both path separators
    species = file.parent.name.split(".", 1)[-1].replace("_", " ")
    return DownloadEntry(f"{file.parent.name}/{file.name}", species, annotation, split)


def _build_annotation(present: Container[int]) -> Annotation:
    """Return the value of every group, given the ids of the attributes that are present."""
    return {
        group: tuple(value for value, attribute_id in values.items() if attribute_id in present)
        for group, values in CUB_ATTRIBUTE_IDS.items()
    }


class _KohRecord(BaseModel):
    img_path: str
    """An absolute path on the authors' machine."""
    attribute_label: list[Literal[0, 1]] = Field(
        min_length=len(KOH_ATTRIBUTE_IDS), max_length=len(KOH_ATTRIBUTE_IDS)
    )

    @property
    def present_attribute_ids(self) -> set[int]:
        return {
            attribute_id
            for attribute_id, bit in zip(KOH_ATTRIBUTE_IDS, self.attribute_label, strict=True)
            if bit
        }


def _read_koh_records(file: Path) -> list[_KohRecord]:
    try:
        with file.open("rb") as stream:
            content = _RestrictedUnpickler(stream).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise LangCBMError(f"Cannot read {file} as plain data: {error}") from error
    try:
        return TypeAdapter(list[_KohRecord]).validate_python(content)
    except ValidationError as error:
        raise LangCBMError(
            f"{file} is not a list of records with `img_path` and {len(KOH_ATTRIBUTE_IDS)} "
            "zeros and ones in `attribute_label`. "
            "Use the files in CUB_processed/class_attr_data_10."
        ) from error


class _IntegerType:
    """Replaces the `numpy.dtype` of a label during unpickling."""

    order: Literal["little", "big"] = "little"

    def __init__(self, code: str, *_: object) -> None:
        if code[0] not in "iub":
            raise pickle.UnpicklingError(f"it holds numbers of type {code}, not integers")

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.order = "big" if state[1] == ">" else "little"


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing. It converts NumPy integer labels to `int`."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "numpy", "dtype":
                return _IntegerType
            case "numpy.core.multiarray" | "numpy._core.multiarray", "scalar":
                return lambda kind, raw: int.from_bytes(raw, kind.order)
            case "_codecs", "encode":  # protocol 2 encodes bytes this way
                return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
