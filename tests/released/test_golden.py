"""The outputs of the stored tiny model through every interface equal those in golden/.

After an intended change, delete the interface's file: the test writes it again and fails once.
"""

import base64
import json
import re
import shutil
import sys
from contextlib import chdir
from dataclasses import asdict
from pathlib import Path

import mlflow.pyfunc
import pandas as pd
import pydicom
import pytest

import langcbm
from langcbm.pipeline.tracking.pyfunc import save_pyfunc
from langcbm.scoring.bundle import Bundle
from tests.deploy.server.running import running
from tests.released.commands import TOLERANCE, read_rows, run_command, score_inbox
from tests.review.server import ReviewServer

TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)")
DECIMAL = re.compile(r"(?<![\d.])-?\d\.\d+(?![\d.])")
# Times, the hardware, and what a rounding difference can add to or remove from a list.
VOLATILE_KEYS = {"seconds", "writing_seconds", "results_sha256", "doubts", "inference"}


def flatten(value, path=""):
    """Yield (path, leaf) pairs. Decimals inside a text become leaves of their own."""
    if isinstance(value, dict):
        for key in value.keys() - VOLATILE_KEYS:
            yield from flatten(value[key], f"{path}/{key}")
    elif isinstance(value, list | tuple) and value:
        yield from flatten(dict(enumerate(value)), path)
    elif isinstance(value, str):
        text = TIME.sub("TIME", value.replace(str(Path.cwd()), "SITE"))
        yield path, DECIMAL.sub("#", text)
        yield from ((f"{path}#{i}", float(n)) for i, n in enumerate(DECIMAL.findall(text)))
    else:
        yield path, round(value, 4) if isinstance(value, float) else value


def assert_matches_golden(name, outputs):
    path = Path(__file__).with_name("golden") / f"{name}.json"
    actual = json.loads(json.dumps(dict(flatten(outputs))))
    if not path.exists():
        path.write_text(json.dumps(actual, indent=0, sort_keys=True) + "\n")
        pytest.fail(f"Wrote {path}. Review it, and run the test again.")
    assert actual == {
        key: pytest.approx(value, abs=TOLERANCE) if isinstance(value, float) else value
        for key, value in json.loads(path.read_text()).items()
    }


@pytest.fixture
def images(site):
    """A damaged file, an out-of-distribution image, an ordinary one and a DICOM file."""
    names = ("0-damaged.png", "0-foreign.png", "0.png", "6.dcm")
    for path in (site / "inbox").iterdir():
        if path.name not in names and path.name != "1.png":
            path.unlink()
    return [(site / "inbox" / name).read_bytes() for name in names]


def test_python_api_matches_golden(images):
    model = langcbm.load("model")
    predictions = model.predict(images)
    predictions += [
        *model.classify([predictions[2].description, "The image shows bar."]),
        model.intervene(predictions[2], {"bar": "yes"}),
        model.intervene(predictions[1], {}, override_foreign=True),
        model.reread(images[2], {"spots": []}),
    ]
    assert_matches_golden("python", [asdict(prediction) for prediction in predictions])


def test_score_command_matches_golden(images):
    score_inbox("new.csv", "--dicom-sr", "reports", "--fhir", "fhir.ndjson")
    (report_path,) = Path("reports").rglob("*.dcm")
    report = pydicom.dcmread(report_path)
    outputs = {
        "rows": read_rows("new.csv"),
        "run_record": json.loads(Path("new.csv.run.json").read_text()),
        "fhir": [json.loads(line) for line in Path("fhir.ndjson").read_text().splitlines()][-5:],
        "report": [
            str(element.value)
            for element in report.iterall()
            if element.keyword in {"CodeMeaning", "TextValue", "NumericValue", "PatientID"}
        ],
    }
    assert_matches_golden("score", outputs)


def test_http_api_matches_golden(images):
    with running("model") as server:
        predictions = server.predict_form(images).json()["predictions"]
        intervention = {"prediction": predictions[2], "corrections": {"bar": "yes"}}
        descriptions = {"descriptions": [predictions[3]["description"]]}
        outputs = {
            "predict": predictions,
            "intervene": server.client.post("/v1/intervene", json=intervention).json(),
            "classify": server.client.post("/v1/classify", json=descriptions).json(),
            "schema": server.client.get("/v1/schema").raise_for_status().json(),
        }
    assert_matches_golden("http", outputs)


def test_mlflow_model_matches_golden(images, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds its copy of the package
    bundle = Bundle.open(Path("model"))
    save_pyfunc(bundle, bundle.manifest.release, Path("pyfunc"))
    frame = pd.DataFrame({"image": [base64.b64encode(image).decode() for image in images]})
    results = mlflow.pyfunc.load_model("pyfunc").predict(frame)
    assert_matches_golden("mlflow", results.to_dict("records"))


def test_review_api_and_export_match_golden(site):
    with ReviewServer(site / "results.csv") as server:
        cases = [server.case(index) for index in (0, 1, 2, 5)]
    run_command("export", "results.csv", "--out", "new.csv")
    assert_matches_golden("review", {"cases": cases, "export": read_rows("new.csv")[:6]})


def test_evaluate_stage_matches_golden(site, run_stage):
    with chdir("project"):
        shutil.rmtree("outputs/evaluation")
        run_stage("evaluate")
        metrics = json.loads(Path("outputs/evaluation/metrics.json").read_text())
    assert_matches_golden("evaluate", metrics)
