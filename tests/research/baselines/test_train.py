from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as tf

from langcbm.concepts.schema import Schema, encode_concept_labels
from langcbm.data.examples import filter_by_split
from langcbm.data.targets import TargetSettings, verbalize_examples
from langcbm.errors import LangCBMError
from langcbm.evaluation.intervention_curves import compute_intervention_curve
from langcbm.evaluation.metrics import compute_metrics
from langcbm.images.preprocessing import ImageSettings
from langcbm.research.baselines.baseline import Baseline
from langcbm.research.baselines.encoders import VisionEncoder, VlmVisionEncoder
from langcbm.research.baselines.settings import BASELINE_NAMES, BaselineSettings
from langcbm.research.baselines.train import train_baselines
from langcbm.training.augmentation import Augmentation
from langcbm.training.lora import add_adapter
from langcbm.training.sft.batches import SftCollator
from langcbm.vlm.backbone import Backbone
from tests.tiny import IMAGE_SETTINGS, IMAGE_SIZE, PROMPT, SCHEMA
from tests.training_runs import make_sft_config

TRAIN_MODULE = "langcbm.research.baselines.train"
AUGMENTATION = Augmentation(flip=True)


@pytest.fixture
def train(tiny_bases, tiny_examples, tmp_path, monkeypatch):
    monkeypatch.setattr(f"{TRAIN_MODULE}.HEAD_LEARNING_RATES", (0.01, 0.1))  # a shorter search
    monkeypatch.setattr(f"{TRAIN_MODULE}._MIN_HEAD_STEPS", 60)

    def run(*names, config=None, examples=tiny_examples, epochs=1, seed=0, **settings):
        config = config or make_sft_config(tiny_bases["smolvlm"])
        targets = verbalize_examples(examples, SCHEMA, TargetSettings(epochs=epochs))
        settings = {"learning_rate": 0.002} | settings
        arguments = (names, config, BaselineSettings(**settings), SCHEMA, examples, targets)
        return train_baselines(*arguments, seed=seed, cache=tmp_path / "features")

    return run


@pytest.fixture
def forward_calls(monkeypatch):
    """Record each forward pass: the encoder, its pixels, and whether gradients were enabled."""
    calls, forward = [], VisionEncoder.forward

    def spy(encoder, pixels):
        calls.append((encoder, pixels, torch.is_grad_enabled()))
        return forward(encoder, pixels)

    monkeypatch.setattr(VisionEncoder, "forward", spy)
    return calls


def test_every_baseline_learns_and_round_trips_through_its_file(train, tiny_examples, tmp_path):
    partly_blank = [
        replace(e, annotation={"bar": e.annotation["bar"]}) if index % 8 == 0 else e
        for index, e in enumerate(tiny_examples)
    ]
    test = filter_by_split(tiny_examples, "test")
    concept_labels, labels = (
        encode_concept_labels([e.annotation for e in test], SCHEMA),
        [e.label for e in test],
    )
    for name, baseline in train(*BASELINE_NAMES, examples=partly_blank, epochs=2).items():
        result = baseline.answer(test)
        metrics = compute_metrics(SCHEMA, test, result.predictions)
        assert metrics.label_accuracy.value > 0.85, name
        baseline.save(tmp_path / name, test)
        reloaded = Baseline.open(tmp_path / name, SCHEMA).answer(test[5:1:-1])
        for old, new in zip(result.predictions[5:1:-1], reloaded.predictions, strict=True):
            assert (old.label, old.concepts) == (new.label, new.concepts)
            assert old.confidence == pytest.approx(new.confidence, abs=1e-4)
        if name == "black-box":
            assert result.correctable is result.bottleneck is None
            continue
        assert metrics.concept_macro_f1.value > 0.85, name
        for prediction in result.predictions:
            assert all(SCHEMA.parse_value(g, a) == a for g, a in prediction.concepts.items())
            assert sum(prediction.probabilities["colour"].values()) == pytest.approx(1, abs=1e-4)
        curve = compute_intervention_curve(
            SCHEMA, result.correctable, concept_labels, labels, "expected-change"
        )
        assert curve.accuracy[0] == pytest.approx(metrics.label_accuracy.value)
        assert len(result.bottleneck) == len(test)


def test_encoder_trains_once_on_sft_images_with_sft_lora_targets(
    train, tiny_base, tiny_examples, forward_calls
):
    config = make_sft_config(tiny_base).model_copy(update={"augment": AUGMENTATION})
    trained = train("cbm-independent", "cbm-sequential-hard", config=config, seed=3)
    backbone = Backbone.load(tiny_base, PROMPT, IMAGE_SETTINGS)
    targets = verbalize_examples(tiny_examples, SCHEMA, TargetSettings(epochs=1))[:96]
    collator = SftCollator(
        backbone, SCHEMA, {e.id: e for e in tiny_examples}, [], config.image, AUGMENTATION, 3
    )
    training_pixels = np.concatenate([pixels for _, pixels, training in forward_calls if training])
    assert torch.equal(
        backbone.to_pixel_values(training_pixels), collator.load_pixel_values(targets)
    )

    encoder = forward_calls[-1][0]
    weights = {name: w for name, w in encoder.model.named_parameters() if w.requires_grad}
    add_adapter(backbone, config.lora)
    adapted = {name for name, w in backbone.model.named_parameters() if w.requires_grad}
    assert set(weights) == {
        name for name in adapted if backbone.architecture.submodule_names.language not in name
    }
    assert any(w.any() for name, w in weights.items() if "lora_B" in name)

    forward_calls.clear()
    for baseline in trained.values():
        baseline.answer(filter_by_split(tiny_examples, "test"))
    assert sum(len(pixels) for _, pixels, _ in forward_calls) == 24


def test_result_depends_on_seed_but_not_on_other_baselines(train, tiny_examples):
    runs = [
        train("cbm-sequential"),
        train("black-box", "cbm-independent-hard", "cbm-sequential"),
        train("cbm-sequential", seed=1),
    ]
    alone, together, other = (run["cbm-sequential"].answer(tiny_examples[-4:]) for run in runs)
    assert alone.predictions == together.predictions != other.predictions


def test_frozen_features_are_cached_by_encoder_and_preprocessing(train, tiny_bases, forward_calls):
    train("black-box", frozen=True)
    assert [training for *_, training in forward_calls] == [False] * ((96 + 48) // 16)
    forward_calls.clear()
    train("cbm-independent", frozen=True, seed=1)
    assert not forward_calls
    cropped = {"image": ImageSettings(size=IMAGE_SIZE, crop=0.5)}
    for config in (
        make_sft_config(tiny_bases["llava"]),
        make_sft_config(tiny_bases["smolvlm"]).model_copy(update=cropped),
    ):
        forward_calls.clear()
        train("black-box", config=config, frozen=True)
        assert forward_calls


def test_resnet_backbone_learns_and_other_model_type_is_rejected(
    train, tiny_bases, tiny_examples, tmp_path, forward_calls
):
    tf.set_seed(0)
    resnet = tf.ResNetForImageClassification(
        tf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    )
    resnet.save_pretrained(tmp_path / "resnet")
    tf.ConvNextImageProcessorPil().save_pretrained(tmp_path / "resnet")
    baseline = train("black-box", backbone="resnet", resnet={"model": str(tmp_path / "resnet")})
    test = filter_by_split(tiny_examples, "test")
    result = baseline["black-box"].answer(test)
    assert compute_metrics(SCHEMA, test, result.predictions).label_accuracy.value > 0.85
    before, after = (next(model.parameters()) for model in (resnet, forward_calls[-1][0]))
    assert 0 < (after - before).abs().max() < 0.01
    with pytest.raises(LangCBMError, match="as a ResNet: its type is llava"):
        train("black-box", backbone="resnet", resnet={"model": str(tiny_bases["llava"])})


def test_vlm_vision_encoder_holds_no_language_model(tiny_base):
    names = [
        name for name, _ in VlmVisionEncoder(make_sft_config(tiny_base), 0.002).named_parameters()
    ]
    assert all("vision" in name or "connector" in name or "projector" in name for name in names)


def test_invalid_inputs_raise_descriptive_errors(train, tiny_bases, tiny_examples, tmp_path):
    with pytest.raises(LangCBMError, match="no baseline cbm"):
        train("cbm")
    with pytest.raises(LangCBMError, match="validation images"):
        train("cem", examples=filter_by_split(tiny_examples, "train"))
    with pytest.raises(LangCBMError, match="batch_size of 4"):
        train("cem", config=make_sft_config(tiny_bases["smolvlm"], batch_size=1))
    with pytest.raises(LangCBMError, match="diverged"):
        train("black-box", learning_rate=1e30)
    baseline, path = train("black-box", frozen=True)["black-box"], tmp_path / "saved"
    with pytest.raises(LangCBMError, match=r"row 0: gone\.png"):
        baseline.answer([replace(tiny_examples[0], image="gone.png")])
    baseline.save(path, tiny_examples[:1])
    with pytest.raises(LangCBMError, match="no features of row 1"):
        Baseline.open(path, SCHEMA).answer(tiny_examples[:2])
    with pytest.raises(LangCBMError, match="other concepts"):
        Baseline.open(path, Schema(groups={"bar": SCHEMA.groups["bar"]}))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(LangCBMError, match="Cannot read the baseline"):
        Baseline.open(path, SCHEMA)
