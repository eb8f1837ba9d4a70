import base64
from pathlib import Path

import mlflow.pyfunc
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from mlflow.pyfunc import scoring_server

import langcbm
from langcbm import LangCBMError
from langcbm.pipeline.tracking.promotion import promote_version
from langcbm.scoring.results import build_result_row, list_result_columns


@pytest.fixture
def load_champion(client, monkeypatch):
    # MLflow puts the version's copy of the package on the import path.
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    return lambda: mlflow.pyfunc.load_model("models:/cells@champion")


def test_pyfunc_matches_python_api_and_reads_no_paths(register_version, load_champion, images):
    registered = register_version(0.9)
    promote_version("cells", registered.version)
    encoded = [base64.encodebytes(image.read_bytes()).decode() for image in images]
    pyfunc, model = load_champion(), langcbm.load(registered.uri)

    results = pyfunc.predict(pd.DataFrame({"image": [str(images[0]), "AAAA", *encoded]}))

    assert results["status"].tolist()[:2] == ["failed", "failed"]
    assert results.to_dict("records")[2:] == [
        build_result_row(
            str(n), prediction, model.schema, registered.content_hash[:12], registered.content_hash
        )
        for n, prediction in enumerate(model.predict(images), start=2)
    ]
    assert pyfunc.metadata.get_input_schema().input_names() == ["image"]
    assert pyfunc.metadata.get_output_schema().input_names() == list_result_columns(model.schema)

    # The application that `mlflow models serve` runs. A failed row's numbers must be JSON's null.
    records = [{"image": text} for text in (str(images[0]), "AAAA", *encoded)]
    server = TestClient(scoring_server.init(pyfunc))
    reply = server.post("/invocations", json={"dataframe_records": records})
    assert reply.json()["predictions"] == results.to_dict("records")


def test_pyfunc_rejects_version_that_failed_gate(client, register_version, load_champion):
    register_version(0.5, threshold_failures=("Too low.",))
    client.set_registered_model_alias("cells", "champion", "1")

    with pytest.raises(LangCBMError, match=r"failed its quality gate.*Too low"):
        load_champion()


def test_pyfunc_stores_package_as_code_without_pickles(register_version):
    register_version(0.9)
    [directory] = (path.parent for path in Path("mlflow").rglob("MLmodel"))

    assert (directory / "code/langcbm/loading.py").is_file()
    assert not {path.suffix for path in directory.rglob("*")} & {".pkl", ".pyc", ".bin", ".pt"}
    pins = dict(line.split("==") for line in (directory / "requirements.txt").read_text().split())
    assert {"mlflow", "onnxruntime", "pillow", "torch", "transformers"} < pins.keys()
    assert not {"langcbm", "dvc", "trl"} & pins.keys()
    assert "+" not in pins["torch"]
