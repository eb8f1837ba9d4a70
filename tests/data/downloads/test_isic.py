from collections import Counter

import pytest

from langcbm.data.downloads.isic import (
    ISIC_GROUPINGS_FILENAME,
    ISIC_HELD_OUT_FILENAMES,
    read_isic_labels,
)
from langcbm.errors import LangCBMError
from langcbm.pipeline.presets import read_preset_download
from tests import downloads
from tests.downloads import ISIC_IMAGES, write_csv

CODES = ["MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC"]


def read_download(directory):
    return read_preset_download("isic", directory, directory / "concepts.csv")


def write_ground_truth(path, diagnoses):
    rows = [[image, *(float(code == dx.upper()) for code in CODES)] for image, dx in diagnoses]
    write_csv(path, [["image", *CODES], *rows])


def test_read_isic_joins_concepts_to_diagnoses_by_image(tmp_path):
    download = read_download(downloads.write_isic(tmp_path))
    entry = download.entries[1]
    assert (entry.image, entry.label, entry.patient) == ("ISIC_0000001", "melanoma", "HAM_0000000")
    assert entry.annotation == {"border": "irregular", "colours": ("black", "brown")}
    assert entry.metadata["sex"] == "female"
    assert "concepts.csv lists 20 of the 21 labelled images." in download.notes


def test_read_isic_takes_splits_and_patients_but_not_labels_from_user_table(tmp_path):
    rows = [
        [image.lower(), "user label", "male", "test" * (n < 2), "P1" * (n == 2), "yn"[n % 2], "III"]
        for n, (_, image, _) in enumerate(ISIC_IMAGES[:6])
    ]
    header = ["id", "Label", "Sex", "Set", "Patient ID", "ulcer", "skin type"]
    write_csv(downloads.write_isic(tmp_path) / "concepts.csv", [header, *rows])
    entries = read_download(tmp_path).entries
    assert [entry.split for entry in entries] == ["test"] * 2 + ["train"] * 4
    assert [entry.patient for entry in entries[1:5]] == ["HAM_0000000", "P1", "P1", "HAM_0000002"]
    assert (entries[0].label, entries[0].annotation) == ("melanoma", {"ulcer": "y"})
    assert {"sex": "female", "skin type": "III"}.items() <= entries[0].metadata.items()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ISIC_0000003", "ISIC_3", "row 5: no cell names an image"),
        ("ISIC_", "", r"concepts\.csv: no cell names an image"),
        ("ISIC_0000003", "ISIC_0000000", "rows 2, 5 are both of ISIC_0000000"),
    ],
)
def test_read_isic_reports_row_that_cannot_be_joined(tmp_path, old, new, message):
    table = downloads.write_isic(tmp_path) / "concepts.csv"
    table.write_text(table.read_text().replace(old, new))
    with pytest.raises(LangCBMError, match=message):
        read_download(tmp_path)


def test_read_isic_requires_concepts_table(tmp_path):
    with pytest.raises(LangCBMError, match="Give --concepts"):
        read_preset_download("isic", tmp_path, None)


def test_isic_2018_gives_same_labels_and_lesions_as_ham10000(tmp_path):
    def summarize_entries(entries):
        return [(entry.image, entry.label, entry.patient, entry.split) for entry in entries]

    ham10000_entries, _ = read_isic_labels(downloads.write_isic(tmp_path / "ham"))
    directory = tmp_path / "2018"
    ground_truth_path = (
        directory / "ISIC2018_Task3_Training_GroundTruth/ISIC2018_Task3_Training_GroundTruth.csv"
    )
    write_ground_truth(ground_truth_path, [lesion[1:] for lesion in ISIC_IMAGES])
    assert read_isic_labels(directory)[1][-1].startswith(
        f"Warning: there is no {ISIC_GROUPINGS_FILENAME}"
    )

    write_csv(
        directory / ISIC_GROUPINGS_FILENAME,
        [("lesion_id", "image"), *(lesion[:2] for lesion in ISIC_IMAGES)],
    )
    write_ground_truth(directory / ISIC_HELD_OUT_FILENAMES["test"], [("ISIC_9", "df")])
    test_entry = ("ISIC_9", "dermatofibroma", None, "test")
    assert summarize_entries(read_isic_labels(directory)[0]) == [
        *summarize_entries(ham10000_entries),
        test_entry,
    ]

    write_ground_truth(ground_truth_path, [("ISIC_1", "nv"), ("ISIC_2", "neither")])
    with pytest.raises(LangCBMError, match="row 3: exactly one diagnosis"):
        read_isic_labels(directory)


def test_isic_2024_gives_binary_labels_and_patient_ids(tmp_path):
    rows = [("isic_id", "target", "patient_id", "lesion_id"), ("ISIC_1", 0, "IP_1", "IL_1")]
    write_csv(tmp_path / "train-metadata.csv", [*rows, ("ISIC_2", 1, "IP_1", "")])
    entries, _ = read_isic_labels(tmp_path)
    assert [(e.label, e.patient) for e in entries] == [("benign", "IP_1"), ("malignant", "IP_1")]


def test_real_metadata_has_expected_counts(real_data):
    entries, _ = read_isic_labels(real_data / "ham10000")
    labels = Counter(entry.label for entry in entries)
    assert (labels.total(), len(labels), len({e.patient for e in entries})) == (10_015, 7, 7_470)
    with pytest.raises(LangCBMError, match="holds no labels"):
        read_isic_labels(real_data / "isic2024")
