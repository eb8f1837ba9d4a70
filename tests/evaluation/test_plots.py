import csv

import matplotlib
from PIL import Image

from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example
from langcbm.evaluation.plots import write_evaluation_plots, write_plot_csv
from langcbm.hashing import hash_files
from langcbm.prediction import Prediction

SCHEMA = Schema.model_validate(
    {"groups": {"size": {"template": "It is {value}.", "values": ["small", "large"]}}}
)


def write_plots(rows, output_directory):
    examples = [
        Example("row", "a.png", "", actual, "test", {"size": "small"}) for actual, *_ in rows
    ]
    predictions = [
        Prediction(
            "scored",
            label=label,
            confidence=confidence,
            concepts={"size": "small"},
            probabilities={"size": {"small": 0.8, "large": 0.2}},
        )
        for _, label, confidence in rows
    ]
    write_evaluation_plots(SCHEMA, examples, predictions, output_directory)


def test_plots_preserve_user_text_and_are_deterministic(tmp_path):
    special_name = r'$\frac{$, "細胞"'
    rows = [
        (special_name, special_name, 1.0),
        ("007", special_name, 0.96),
        ("007", "007", 0.5),
        ("007", None, None),
    ]
    write_plots(rows, tmp_path / "first")
    with matplotlib.rc_context({"font.size": 30}):
        write_plots(rows, tmp_path / "second")

    with (tmp_path / "first/labels.csv").open(encoding="utf-8") as file:
        assert list(csv.reader(file)) == [
            ["actual", "predicted"],
            [special_name, special_name],
            ["007", special_name],
            ["007", "007"],
            ["007", "(withheld)"],
        ]
    reliability = (tmp_path / "first/reliability.csv").read_text()
    assert reliability == "confidence,accuracy,count\n0.5,1.0,1\n0.98,0.5,2\n"
    assert len(hash_files(tmp_path / "first")) == 6
    assert hash_files(tmp_path / "first") == hash_files(tmp_path / "second")


def test_confusion_plot_fits_200_classes_with_all_labels_withheld(tmp_path):
    write_plots([(f"class {number}", None, None) for number in range(200)], tmp_path)
    with Image.open(tmp_path / "confusion.png") as image:
        assert image.height / 200 > 12
    assert (tmp_path / "reliability.csv").read_text() == "confidence,accuracy,count\n"


def test_write_plot_csv_escapes_formula_cells(tmp_path):
    write_plot_csv(tmp_path / "labels.csv", ["=head", "b"], [("=1+cmd", "@A1"), ("a", -0.5)])
    assert (tmp_path / "labels.csv").read_text() == "'=head,b\n'=1+cmd,'@A1\na,-0.5\n"
