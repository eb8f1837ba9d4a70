"""Small downloads with each public data set's layout and quirks, and made-up content."""

import csv
import itertools
import pickle
import random

import numpy as np
from PIL import Image

from langcbm.concepts.schema import Schema
from langcbm.data.downloads.cub import CUB_ATTRIBUTE_COUNT, CUB_ATTRIBUTE_IDS, KOH_ATTRIBUTE_IDS
from langcbm.pipeline.presets import get_preset_schema_path

_serial = itertools.count()


def write_random_image(path, mode="RGB"):
    """No two are alike."""
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(next(_serial)).integers(256, size=(12, 16, 3), dtype=np.uint8)
    Image.fromarray(noise).convert(mode).save(path)


def write_lines(path, rows, end="\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(" ".join(map(str, row)) for row in rows) + end)


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


CUB_CLASSES = {1: "001.Absent_Auk", 2: "002.Coal_black_Crow", 4: "004.Pied_Wren"}
BLACK, WHITE = CUB_ATTRIBUTE_IDS["wing_color"]["black"], CUB_ATTRIBUTE_IDS["wing_color"]["white"]
CUB_CLASS_ATTRIBUTES = {1: set(), 2: {BLACK}, 3: set(), 4: {BLACK, WHITE}}
CUB_IMAGES = [
    (8 * class_index + n + 1, number, f"{name}/Bird_{number}_{n}.jpg", n < 6)
    for class_index, (number, name) in enumerate(CUB_CLASSES.items())
    for n in range(8)
]
"""Each image's id, class, path and whether it is for training."""


def write_cub(directory):
    """Class 1 has no images, class 3 no rows, and one image is greyscale."""
    root = directory / "CUB_200_2011"
    for name, field in {"image_class_labels": 1, "images": 2, "train_test_split": 3}.items():
        rows = [(bird[0], int(bird[3]) if field == 3 else bird[field]) for bird in CUB_IMAGES]
        write_lines(root / f"{name}.txt", rows)
    percents = [
        [50.0 if attribute in present else 49.9 for attribute in range(1, CUB_ATTRIBUTE_COUNT + 1)]
        for present in CUB_CLASS_ATTRIBUTES.values()
    ]
    write_lines(root / "attributes/class_attribute_labels_continuous.txt", percents)
    for image, number, path, _ in CUB_IMAGES:
        if number != 1:
            write_random_image(root / "images" / path, "L" if image == 9 else "RGB")
    return directory


def write_koh_pickles(directory, protocol=3):
    """The labels are NumPy's integers, as indexing an array leaves them."""
    directory.mkdir(parents=True)
    for name, indices in {"train": (0, 1, 2, 3), "val": (4, 5), "test": (6, 7)}.items():
        records = [
            {
                "id": image,
                "img_path": f"/authors/disk/CUB_200_2011/images/{path}",
                "class_label": number - 1,
                "attribute_label": list(
                    np.isin(KOH_ATTRIBUTE_IDS, [*CUB_CLASS_ATTRIBUTES[number], 2]).astype(np.int64)
                ),
            }
            for image, number, path, _ in CUB_IMAGES
            if (image - 1) % 8 in indices
        ]
        (directory / f"{name}.pkl").write_bytes(pickle.dumps(records, protocol))


AWA2_CLASS_ATTRIBUTES = {
    "antelope": {"horns"},
    "grizzly+bear": set(),
    "killer+whale": {"black", "domestic"},
}


def write_awa2(directory):
    """The bear has no images."""
    root, attributes = (
        directory / "Animals_with_Attributes2",
        Schema.load(get_preset_schema_path("awa2")).groups,
    )
    for name, names in {"classes": AWA2_CLASS_ATTRIBUTES, "predicates": attributes}.items():
        write_lines(root / f"{name}.txt", [[f"{n:6}\t{name}"] for n, name in enumerate(names, 1)])
    matrix = [
        [int(name in present) for name in attributes] for present in AWA2_CLASS_ATTRIBUTES.values()
    ]
    write_lines(root / "predicate-matrix-binary.txt", matrix, end="")
    for name, n in itertools.product(("antelope", "killer+whale"), range(6)):
        write_random_image(root / "JPEGImages" / name / f"{name}_{10001 + n}.jpg")
    return directory


ISIC_IMAGES = [(f"HAM_{n // 2:07}", f"ISIC_{n:07}", "mel" if n < 10 else "nv") for n in range(21)]


def write_isic(directory):
    """HAM10000, with two images of each lesion. concepts.csv lacks the last image."""
    header = ["lesion_id", "image_id", "dx", "dx_type", "age", "sex", "localization"]
    rows = [(*lesion, "histo", "", "female", "back") for lesion in ISIC_IMAGES]
    write_csv(directory / "HAM10000_metadata.csv", [header, *rows])
    for n, (_, image, _) in enumerate(ISIC_IMAGES):
        write_random_image(directory / f"HAM10000_images_part_{n % 2 + 1}" / f"{image}.jpg")
    concepts = [
        (f"{image}.jpg", ["regular", "irregular"][n % 2], ["brown", "brown; black", "none"][n % 3])
        for n, (_, image, _) in enumerate(ISIC_IMAGES[:-1])
    ]
    write_csv(directory / "concepts.csv", [("File", "Border", "Colours"), *concepts])
    return directory


DERM7PT_DIAGNOSES = ["melanoma (in situ)", "clark nevus", "melanoma", "blue nevus", "melanosis"]


def write_derm7pt(directory):
    """The first image's directory is misspelt in its case, and the indexes are out of order."""
    root, rng = directory / "release_v0", random.Random(0)
    groups = Schema.load(get_preset_schema_path("derm7pt")).groups
    rows = [
        {
            "case_num": n + 1,
            "diagnosis": DERM7PT_DIAGNOSES[n % 5],
            "seven_point_score": n % 5,
            **{name: rng.choice(list(group.values)) for name, group in groups.items()},
            "level_of_diagnostic_difficulty": "low",
            "elevation": "flat",
            "location": "back",
            "sex": ["female", "male"][n % 2],
            "management": "excision",
            "clinic": f"Fcl/c{n}.jpg",
            "derm": f"{'Fcl' if n else 'FCl'}/d{n}.jpg",
            "case_id": "",
            "notes": "",
        }
        for n in range(20)
    ]
    write_csv(root / "meta/meta.csv", [rows[0].keys(), *(row.values() for row in rows)])
    for name, positions in {
        "test": range(5),
        "valid": range(5, 10),
        "train": range(10, 20),
    }.items():
        write_csv(root / f"meta/{name}_indexes.csv", [["indexes"], *zip(reversed(positions))])
    for kind, n in itertools.product("cd", range(20)):
        write_random_image(root / f"images/Fcl/{kind}{n}.jpg")
    return directory


def write_wbcatt(directory):
    groups, rng = Schema.load(get_preset_schema_path("wbcatt")).groups, random.Random(0)
    for split, size in {"train": 8, "val": 4, "test": 2}.items():
        rows = [["label", *groups, "path"]]
        for n in range(size):
            write_random_image(
                directory / (path := f"PBC_dataset_normal_DIB/cells/{split}_{n}.jpg")
            )
            values = [rng.choice(list(group.values)) for group in groups.values()]
            rows.append([["Basophil", "Monocyte"][n % 2], *values, path])
        write_csv(directory / f"pbc_attr_v1_{split}.csv", rows)
    return directory
