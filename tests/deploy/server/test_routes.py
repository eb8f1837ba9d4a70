import io
import json
import tempfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import SecondaryCaptureImageStorage, generate_uid

from langcbm.errors import UnavailableError
from tests.deploy.server.running import assert_matches_prediction

CONCEPTS = {"colour": "blue", "bar": "no", "spots": ("red",)}


def encode_image(image, **options):
    image.save(buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def convert_to_dicom(file):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = SecondaryCaptureImageStorage, generate_uid()
    dataset.PatientName = "Planted^Name"
    dataset.set_pixel_data(np.asarray(Image.open(io.BytesIO(file))), "RGB", 8)
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


@pytest.fixture
def response_prediction(server, model):
    response = server.client.post(
        "/v1/classify", json={"descriptions": [model.schema.format_description(CONCEPTS)]}
    )
    return response.json()["predictions"][0]


def intervene(server, prediction, corrections, **extra_fields):
    body = {"prediction": prediction, "corrections": corrections, **extra_fields}
    return server.client.post("/v1/intervene", json=body)


def test_predict_matches_python_api_for_body_and_form(server, model, files):
    (exif := Image.Exif())[0x0112] = 6
    image = Image.open(io.BytesIO(files[0]))
    rotated = encode_image(image.transpose(Image.Transpose.ROTATE_90), format="PNG", exif=exif)
    sent = [*files[:12], rotated, convert_to_dicom(files[0]), files[1][:60], b"no image", b""]
    expected = model.predict(sent)

    together = server.predict_form(sent).json()["predictions"]
    alone = [server.predict(file).json()["predictions"][0] for file in sent[:-1]]

    for predictions in (together, [*alone, together[-1]]):
        for response_prediction, prediction in zip(predictions, expected, strict=True):
            assert_matches_prediction(response_prediction, prediction)
            assert response_prediction["model_version"] == model.version
            assert response_prediction["model_hash"] == model.content_hash
    assert [a["reason"] for a in together[-3:]] == [p.reason for p in expected[-3:]]
    assert [a["status"] == "failed" for a in together] == [False] * 14 + [True] * 3
    assert together[0]["description"] == together[12]["description"] == together[13]["description"]


def test_large_upload_is_not_written_to_disk(start_server, monkeypatch):
    server = start_server(body_bytes=5 * 10**6)
    monkeypatch.setattr(tempfile, "TemporaryFile", None)

    response = server.predict_form([encode_image(Image.new("RGB", (800, 800)), format="BMP")])

    assert response.json()["predictions"][0]["status"] != "failed"


@pytest.mark.parametrize(
    "request_",
    [
        {},
        {"data": {"image": "cell.png"}, "files": {"other": b"x"}},
        {"content": b"junk", "headers": {"content-type": "multipart/form-data"}},
        {"content": b"junk", "headers": {"content-type": "multipart/form-data; boundary=b"}},
    ],
)
def test_predict_without_files_gives_422_with_advice(server, request_):
    response = server.client.post("/v1/predict", **request_)

    assert response.status_code == 422
    assert "form" in response.json()["detail"]


def test_classify_matches_python_api(server, model):
    texts = [model.schema.format_description(CONCEPTS), "", "<script>赤</script>"]

    response = server.client.post("/v1/classify", json={"descriptions": texts})

    for response_prediction, prediction in zip(
        response.json()["predictions"], model.classify(texts), strict=True
    ):
        assert_matches_prediction(response_prediction, prediction)


def test_intervene_accepts_prediction_from_predict(server, model, files):
    (response_prediction,) = server.predict(files[0]).json()["predictions"]
    corrections = {"bar": "yes", "spots": []}

    corrected = intervene(server, response_prediction, corrections).json()

    assert_matches_prediction(corrected, model.intervene(model.predict(files[:1])[0], corrections))
    assert corrected["concepts"].items() >= corrections.items()


def test_intervene_withholds_ood_label_until_overridden(server, model, response_prediction):
    ood_prediction = response_prediction | {
        "status": "review",
        "label": None,
        "confidence": None,
        "foreign": True,
    }

    once = intervene(server, ood_prediction, {"bar": "yes"}).json()
    twice = intervene(server, once, {"colour": "light blue"}).json()
    overridden = intervene(server, twice, {}, override_foreign=True).json()

    assert [(a["label"], a["foreign"]) for a in (once, twice)] == [(None, True)] * 2
    (expected,) = model.classify([twice["description"]])
    assert_matches_prediction(overridden, replace(expected, label="barred", confidence=None))
    assert intervene(server, twice, {"bar": "no"}, override_foreign="no").status_code == 422
    del twice["foreign"]
    assert "foreign: Field required" in intervene(server, twice, {"bar": "no"}).json()["detail"]


@pytest.mark.parametrize(
    ("changes", "corrections", "code", "message"),
    [
        ({}, {"size": "big"}, 422, "no group 'size'"),
        ({}, {"colour": "pink"}, 422, "no value 'pink'"),
        ({"label": "forged"}, {}, 422, "at least one group"),
        ({"concepts": {"colour": ["blue", "light blue"]}}, {"bar": "no"}, 422, "exactly one"),
        ({"probabilities": {"colour": {"pink": 1}}}, {"bar": "no"}, 422, "probabilities"),
        ({"probabilities": {"bar": {"yes": 7, "no": 0}}}, {"spots": []}, 422, "probabilities"),
        ({"model_version": "cells/1"}, {"bar": "no"}, 409, "Another version"),
        ({"model_hash": "0" * 64}, {"bar": "no"}, 409, "Another model named"),
    ],
)
def test_invalid_intervention_gives_reason(
    server, response_prediction, changes, corrections, code, message
):
    response = intervene(server, response_prediction | changes, corrections)

    assert response.status_code == code
    assert message in response.json()["detail"]


@pytest.mark.parametrize(
    ("body", "code", "message"),
    [
        pytest.param("{", 422, "JSON", id="unfinished"),
        pytest.param('{"description": ["a"]}', 422, "descriptions: Field required", id="misspelt"),
        pytest.param('{"descriptions": ["\\ud800"]}', 422, "unicode", id="surrogate"),
        pytest.param('{"descriptions": ["a"], "\\ud800": 1}', 422, "body", id="surrogate key"),
        pytest.param("[" * 100_000, 422, "nested too deeply", id="very deep"),
        pytest.param(f'{{"descriptions": {"[" * 600}{"]" * 600}}}', 422, "string", id="deep"),
        pytest.param(json.dumps({"descriptions": ["a"] * 1001}), 413, "1000 items", id="many"),
        pytest.param(json.dumps({"descriptions": [[1] * 10**5]}), 413, "20,000 values", id="wide"),
        pytest.param(json.dumps({"descriptions": ["a" * 50_001]}), 413, "50000", id="long"),
    ],
)
def test_invalid_json_gives_short_reason(server, body, code, message):
    headers = {"content-type": "application/json"}

    response = server.client.post("/v1/classify", content=body, headers=headers)

    assert (response.status_code, message in response.json()["detail"]) == (code, True), (
        response.text
    )
    assert len(response.text) < 300


@pytest.mark.parametrize("depth", [100, 300, 900, 990, 5000, 300_000])
@pytest.mark.parametrize("brackets", [("[", "]"), ('{"a":', "}")], ids=["arrays", "objects"])
def test_deeply_nested_json_is_rejected_in_any_field(server, response_prediction, depth, brackets):
    nested = brackets[0] * depth + "1" + brackets[1] * depth
    body = {"prediction": response_prediction, "corrections": {"bar": "no"}}
    for path, template in [
        ("/v1/classify", {"descriptions": "NESTED"}),
        ("/v1/intervene", body | {"corrections": {"bar": "NESTED"}}),
        ("/v1/intervene", body | {"prediction": response_prediction | {"concepts": "NESTED"}}),
        ("/v1/intervene", body | {"unknown": "NESTED"}),
    ]:
        content = json.dumps(template).replace('"NESTED"', nested)
        headers = {"content-type": "application/json"}
        response = server.client.post(path, content=content, headers=headers)
        assert (response.status_code, len(response.text) < 600) == (422, True), response.text[:600]


def test_intervene_accepts_prediction_without_newer_keys(server, model, response_prediction):
    del response_prediction["model_hash"], response_prediction["reason_code"]

    assert (
        intervene(server, response_prediction, {"bar": "yes"}).json()["model_hash"]
        == model.content_hash
    )


def test_json_with_wrong_content_type_gives_415(server):
    assert server.client.post("/v1/classify", content='{"descriptions": ["a"]}').status_code == 415


def test_schema_lists_groups_values_and_sentences(server, model):
    schema = server.client.get("/v1/schema").json()

    assert (schema["model_version"], schema["model_hash"]) == (model.version, model.content_hash)
    assert list(schema["groups"]) == list(model.schema.groups)
    spots = schema["groups"]["spots"]
    assert (spots["kind"], spots["values"]) == ("any-of", ["red", "yellow"])
    assert spots["sentences"][-1] == model.schema.format_description({"spots": ()})


def test_openapi_is_served_without_cdn_pages(server):
    assert "/v1/intervene" in server.client.get("/openapi.json").json()["paths"]
    assert {server.client.get(page).status_code for page in ("/docs", "/redoc")} == {404}


def test_metrics_count_requests_and_omit_client_paths(start_server, model, files):
    server = start_server()
    server.predict_form([files[0], files[1], b"no image"])
    server.client.get("/patients/Planted")

    assert server.metric("langcbm_images_total", model_version=model.version) == 3
    assert server.metric("langcbm_images_total", status="failed") == 1
    assert server.metric("langcbm_batch_size_sum") == 2
    assert server.metric("langcbm_requests_total", route="/v1/predict", code="200") == 1
    assert server.metric("langcbm_requests_total", route="other", code="404") == 1
    assert "Planted" not in server.client.get("/metrics").text


def test_unavailable_judge_gives_503(server, monkeypatch):
    def raise_unavailable(_):
        raise UnavailableError("The judge is unavailable.")

    monkeypatch.setattr(server.live.model, "classify", raise_unavailable)
    response = server.client.post("/v1/classify", json={"descriptions": ["A wide bar."]})
    assert (response.status_code, response.headers["Retry-After"]) == (503, "10")
