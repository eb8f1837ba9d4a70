import pytest
from PIL import Image

from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example

SCHEMA = """
groups:
  size: {template: "It is {value}.", values: [small, large]}
  marks:
    kind: any-of
    template: It has {value}.
    values: [dots, rods]
    none: It is unmarked.
"""


@pytest.fixture
def schema(tmp_path):
    (tmp_path / "concepts.yaml").write_text(SCHEMA)
    return Schema.load(tmp_path / "concepts.yaml")


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """60 valid rows: 36 train, 12 validation and 12 test. The size determines the label."""
    monkeypatch.chdir(tmp_path)
    rows = []
    for n in range(60):
        Image.new("L", (2, 2), n).save(f"{n}.png")
        split = "train" if n < 36 else "validation" if n < 48 else "test"
        marks = [(), ("dots",), ("dots", "rods")][n % 3]
        annotation = {"size": ["small", "large"][n % 2], "marks": marks}
        label, patient = ["well", "sick"][n % 2], f"MRN-{n // 2}"
        rows.append(Example(f"row {n}", f"{n}.png", str(n), label, split, annotation, patient))
    return rows
