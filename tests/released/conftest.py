"""The site that commit 4b0b2ec stored. `generate.py` wrote v1.tar.xz with that commit."""

import runpy
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from langcbm.files import PACKAGE_DATA_DIRECTORY

ORIGINAL_ROOT = "/srv/site"


@pytest.fixture(scope="session")
def extracted(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("v1.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def site(extracted, force_float32, tmp_path, monkeypatch):
    """A copy, in which only the absolute paths of the run records and the journal are changed."""
    site = shutil.copytree(extracted, tmp_path / "site")
    for record in site.glob("*.run.json"):
        record.write_text(record.read_text().replace(ORIGINAL_ROOT, str(site)))
    with closing(sqlite3.connect(site / ".unfinished.csv.job/journal.sqlite")) as journal, journal:
        query = "UPDATE header SET content = replace(content, ?, ?)"
        journal.execute(query, [ORIGINAL_ROOT, str(site)])
    monkeypatch.chdir(site)
    # Set first, so that the variable is restored even if MLflow writes to it.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    return site


@pytest.fixture
def run_stage():
    return lambda name: runpy.run_path(
        str(PACKAGE_DATA_DIRECTORY / f"pipelines/{name}.py"), run_name="__main__"
    )
