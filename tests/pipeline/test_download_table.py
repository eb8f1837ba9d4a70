import csv
import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest

from langcbm.concepts.schema import Schema
from langcbm.data.sources import read_table_rows
from langcbm.errors import LangCBMError
from langcbm.pipeline import paths
from langcbm.pipeline.data_import import import_download
from langcbm.pipeline.presets import read_preset_download
from langcbm.pipeline.project_files import FileTransaction
from tests import downloads


def import_and_read_rows(download, project):
    settings, report = import_download(download, project, FileTransaction(ExitStack()))
    return read_table_rows(
        settings, Schema.load(project / paths.SCHEMA), project / paths.DATA
    ), report


def read_isic(directory):
    return read_preset_download("isic", directory, directory / "concepts.csv")


@pytest.mark.parametrize("preset", ["cub", "awa2", "isic", "derm7pt"])
def test_import_download_writes_a_table_that_round_trips(tmp_path, preset):
    def get_compared_fields(item):
        metadata = {name: cell for name, cell in item.metadata.items() if cell}
        return item.label, item.annotation, item.patient, metadata

    source = getattr(downloads, f"write_{preset}")(tmp_path / "source")
    download = read_isic(source) if preset == "isic" else read_preset_download(preset, source, None)
    entries = [entry for entry in download.entries if download.images.find_matches(entry.image)]
    rows, _ = import_and_read_rows(download, tmp_path / "project")
    assert list(map(get_compared_fields, rows)) == list(map(get_compared_fields, entries))
    assert [row.requested_split for row in rows] == [entry.split for entry in entries]
    assert len({row.pixel_hash for row in rows} - {None}) == len(entries)


def test_import_download_reports_missing_images_and_classes(tmp_path):
    source = downloads.write_cub(tmp_path / "source")
    downloads.write_random_image(
        source / "CUB_200_2011/images" / downloads.CUB_IMAGES[7][2]
    )  # a test image
    rows, report = import_and_read_rows(
        read_preset_download("cub", source, None), tmp_path / "project"
    )
    assert len(rows) == 16
    assert "7 of 24 annotated images are missing" in report[1]
    assert report[2] == "1 of 3 classes have no training image, and are left out (Absent Auk)."
    assert (tmp_path / "project/data/origin.txt").read_text().splitlines() == report[:3]

    shutil.rmtree(source / "CUB_200_2011/images")
    with pytest.raises(LangCBMError, match="holds none of the annotated images"):
        import_and_read_rows(read_preset_download("cub", source, None), tmp_path / "other")


def test_import_download_accepts_only_identical_duplicates(tmp_path):
    source = downloads.write_isic(tmp_path / "source")
    shutil.copytree(source / "HAM10000_images_part_1", source / "again")
    assert len(import_and_read_rows(read_isic(source), tmp_path / "project")[0]) == 20
    downloads.write_random_image(source / "again/ISIC_0000000.jpg")
    with pytest.raises(LangCBMError, match=r"ISIC_0000000 could mean .* which differ"):
        import_and_read_rows(read_isic(source), tmp_path / "other")


def test_import_download_escapes_formula_cells(tmp_path):
    download = read_isic(downloads.write_isic(tmp_path / "source"))
    metadata = {"=header": "@cell", "quoted": "'=1"}
    entries = [replace(e, label=f"={e.label}", metadata=metadata) for e in download.entries]
    rows, _ = import_and_read_rows(replace(download, entries=entries), tmp_path / "project")
    with (tmp_path / "project/data/labels.csv").open(newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {f"'{entries[0].label}", "'=header", "'@cell", "''=1"} <= cells
    assert not any(cell.startswith(("=", "@")) for cell in cells)
    assert (rows[0].label, rows[0].metadata) == (entries[0].label, metadata)
