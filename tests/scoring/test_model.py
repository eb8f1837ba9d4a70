import hashlib
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from PIL import Image

import langcbm
from langcbm import LangCBMError
from langcbm.data.examples import filter_by_split
from langcbm.vlm.outputs import VlmOutput
from langcbm.vlm.settings import InferenceConfig
from tests.fake_vlm_server import FakeVlmServer, copy_model_with_canaries
from tests.strategies import annotations
from tests.tiny import SCHEMA

SKY_DESCRIPTION = "The ground is blue. It has no bar. It has no spot."


@pytest.fixture(scope="module")
def model(tiny_bundle):
    return langcbm.load(tiny_bundle)


@pytest.fixture
def model_copy(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "model")


def edit_manifest(model_directory, change):
    manifest = json.loads((model_directory / "model.json").read_text())
    change(manifest)
    (model_directory / "model.json").write_text(json.dumps(manifest))


def test_label_follows_from_description_alone(model, tiny_examples):
    test_examples = filter_by_split(tiny_examples, "test")
    predictions = model.predict([example.image for example in test_examples])
    assert [(p.label, p.concepts) for p in predictions] == [
        (e.label, e.annotation) for e in test_examples
    ]
    assert sum(p.status == "scored" for p in predictions) > 0.75 * len(test_examples)
    from_text = model.classify([prediction.description for prediction in predictions])
    assert [p.label for p in from_text] == [p.label for p in predictions]
    assert sum(predictions[0].probabilities["colour"].values()) == pytest.approx(1)


def test_uncertainty_lowers_confidence_and_never_changes_label(model):
    uncertain_output = VlmOutput(SKY_DESCRIPTION, logits={"bar": {"yes": 0.0, "no": -9.0}})
    confident, uncertain = model.bundle.bottleneck("one-pass").predict_labels(
        [VlmOutput(SKY_DESCRIPTION), uncertain_output]
    )
    assert confident.label == uncertain.label == "sky"
    assert uncertain.confidence < 0.5 < confident.confidence


def test_predict_returns_one_prediction_per_input_in_order(model, tiny_images, tmp_path):
    path = min(tiny_images.iterdir())
    (tmp_path / "bad.png").write_text("not an image")
    with Image.open(path) as image:
        unreadable, file, absent, opened = model.predict(
            [tmp_path / "bad.png", path, "absent", image]
        )
    assert [p.status for p in (unreadable, file, absent, opened)] == ["failed", "scored"] * 2
    assert (unreadable.label, absent.reason) == (None, "No such file or directory")
    assert file.description == opened.description
    assert file.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert model.predict([]) == model.classify([]) == []
    assert len(model.predict(str(path))) == len(model.classify(SKY_DESCRIPTION)) == 1


@pytest.mark.parametrize(
    ("vlm_output", "reason"),
    [
        (VlmOutput(" "), "is empty"),
        (VlmOutput(SKY_DESCRIPTION, finished=False), "was cut off"),
        (VlmOutput(f"{SKY_DESCRIPTION} It has a bar."), "contradicts itself on bar"),
        (VlmOutput("The ground is blue."), "is silent on bar, spots"),
    ],
)
def test_invalid_description_gets_no_label(model, vlm_output, reason):
    (prediction,) = model.bundle.bottleneck("generate").predict_labels([vlm_output])
    assert (prediction.status, prediction.label, prediction.confidence) == ("review", None, None)
    assert prediction.reason == f"the description {reason}"


@given(corrections=annotations(SCHEMA))
def test_intervene_rewrites_description(model, tiny_images, corrections):
    (before,) = model.predict([min(tiny_images.iterdir())])
    after = model.intervene(before, corrections)
    (from_text,) = model.classify([after.description])
    assert after.concepts == from_text.concepts == {**before.concepts, **corrections}
    assert (after.label, after.sha256) == (from_text.label, before.sha256)
    assert after.probabilities.keys() == SCHEMA.groups.keys() - corrections.keys()


def test_intervene_can_resolve_review(model):
    (contradictory,) = model.classify([f"{SKY_DESCRIPTION} It has a bar."])
    assert model.intervene(contradictory, {"colour": "light green"}).label is None
    assert model.intervene(contradictory, {"bar": "yes"}).label == "barred"
    with pytest.raises(LangCBMError, match=r"bar has no value 'maybe'\. Values: yes, no"):
        model.intervene(contradictory, {"bar": "maybe"})


def test_ood_image_has_no_label_until_overridden(model):
    noise = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    images = [Image.fromarray(noise), Image.new("RGB", (32, 32), "magenta")]
    for image, ood_prediction in zip(images, model.predict(images), strict=True):
        edited = model.intervene(ood_prediction, {"bar": "yes"})
        for p in (ood_prediction, edited, model.reread(image, {"bar": "yes"})):
            assert (p.status, p.label, p.confidence, p.evidence) == ("review", None, None, {})
            assert p.foreign
        overridden = model.intervene(edited, {}, override_foreign=True)
        assert (overridden.status, overridden.label, overridden.foreign) == (
            "scored",
            "barred",
            False,
        )


def test_evidence_ranks_concepts_that_decide_label(model):
    barred, leaf = model.classify(
        [SKY_DESCRIPTION.replace("no bar", "a bar"), SKY_DESCRIPTION.replace("blue", "light green")]
    )
    assert next(iter(barred.evidence)) == "bar=yes"
    assert next(iter(leaf.evidence)) == "colour=light green"
    assert list(leaf.evidence.values()) == sorted(leaf.evidence.values(), reverse=True)


def test_truncated_any_of_group_withholds_label_until_corrected(model):
    text = "The ground is blue. It has no bar. It has a red spot."
    (truncated,) = model.bundle.bottleneck("generate").predict_labels(
        [VlmOutput(text, finished=False)]
    )
    assert (
        model.intervene(truncated, {}).label
        is model.intervene(truncated, {"bar": "no"}).label
        is None
    )
    assert model.intervene(truncated, {"spots": ["red"]}).label == "sky"


def test_reread_keeps_correction(model, tiny_examples):
    example = next(e for e in tiny_examples if e.annotation["bar"] == "no")
    prediction = model.reread(example.image, {"bar": "yes"})
    assert (prediction.concepts["bar"], prediction.label) == ("yes", "barred")
    assert prediction.probabilities.keys() == {"colour", "spots"}


def test_inference_config_describes_torch_backend(model):
    config = model.inference_config
    assert (config.backend, config.readout) == ("torch", "one-pass")
    assert config.batch_size == model.readout.batch_size


def test_inference_config_loads_and_describes_remote_backend(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("LANGCBM_VLM_CONCURRENCY", "3")
    model_directory = copy_model_with_canaries(tiny_bundle, tmp_path / "model")
    with FakeVlmServer.from_model_directory(model_directory) as server:
        model = langcbm.load(model_directory, vlm_url=server.url)
        assert server.request_count == 0
        assert model.inference_config == InferenceConfig(
            backend="remote", readout="generate", precision=None, device=None, batch_size=12
        )
        assert server.request_count > 0
        assert model.readout.batch_size == 12


def test_model_directory_holds_no_pickle_image_or_path(tiny_bundle):
    suffixes = {file.suffix for file in tiny_bundle.rglob("*") if file.is_file()}
    assert suffixes <= {".json", ".yaml", ".onnx", ".npz", ".safetensors", ".jinja"}
    texts = [file.read_text() for file in tiny_bundle.rglob("*.json")]
    assert not any(str(tiny_bundle.parents[1]) in text for text in texts)


def test_load_rejects_modified_file(model_copy):
    (model_copy / "concepts.yaml").write_text(
        (model_copy / "concepts.yaml").read_text().replace("red", "tan")
    )
    with pytest.raises(LangCBMError, match=r"damaged: concepts\.yaml changed"):
        langcbm.load(model_copy)


def test_load_rejects_newer_format(model_copy):
    edit_manifest(model_copy, lambda manifest: manifest.update(format_version=3))
    with pytest.raises(LangCBMError, match="has format 3, and this LangCBM reads up to 2"):
        langcbm.load(model_copy)


def test_load_rejects_model_that_failed_gate(model_copy):
    edit_manifest(
        model_copy, lambda m: m["readouts"][m["readout"]].update(gate_failures=["Too low."])
    )
    with pytest.raises(LangCBMError, match=r"failed its quality gate.*Too low"):
        langcbm.load(model_copy)
