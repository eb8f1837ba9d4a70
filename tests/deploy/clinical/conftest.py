from pathlib import Path

import pytest

from langcbm import Prediction
from langcbm.concepts.schema import Schema
from langcbm.hashing import hash_file
from tests.dicom_files import make_dicom


@pytest.fixture(scope="session")
def schema():
    return Schema.load(Path(__file__).parents[2] / "shapes.yaml")


@pytest.fixture
def image(tmp_path):
    content = make_dicom(
        SpecificCharacterSet="ISO_IR 100",
        PatientName="Müller^Zyxwv",
        IssuerOfPatientID="Ward 9",
        StudyDate="20240229",
        StudyTime="101500",
    )
    (tmp_path / "IM1").write_bytes(content)
    return tmp_path / "IM1"


@pytest.fixture
def scored(schema, image):
    concepts = {"colour": "light blue", "bar": "no", "spots": ("red", "yellow")}
    return Prediction(
        "scored",
        label="naevus",
        confidence=0.98765,
        description=schema.format_description(concepts),
        concepts=concepts,
        sha256=hash_file(image),
    )
