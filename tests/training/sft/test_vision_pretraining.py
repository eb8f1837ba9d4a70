import json
import re

import pytest
import torch
from safetensors.torch import load_file

from langcbm.concepts.schema import to_value_tuple
from langcbm.data.examples import filter_by_split
from langcbm.data.targets import TargetSettings, verbalize_examples
from langcbm.errors import LangCBMError
from langcbm.training.descriptions import describe_examples
from langcbm.training.sft.config import SftRunConfig
from langcbm.training.sft.train import train_sft
from langcbm.vlm.outputs import select_most_probable_values
from langcbm.vlm.settings import ADAPTER_WEIGHTS_FILENAME
from tests.tiny import SCHEMA
from tests.training_runs import make_sft_config, make_trained_vlm, train_tiny_adapter


def compute_concept_accuracy(base, adapter, examples):
    vlm = make_trained_vlm(base, adapter)
    outputs = describe_examples(vlm.load_readout("one-pass"), examples, vlm.image_settings, "")
    is_correct = [
        to_value_tuple(value) == to_value_tuple(example.annotation[group])
        for example in examples
        for group, value in select_most_probable_values(SCHEMA, outputs[example.id].logits).items()
    ]
    return sum(is_correct) / len(is_correct)


def test_vision_pretraining_improves_accuracy_of_short_run(tiny_base, tiny_examples, tmp_path):
    accuracy = {}
    for pretrain in (False, True):
        rates = {"learning_rate": 1e-4, "language_learning_rate": 1e-4}
        settings = make_sft_config(tiny_base, tower_first=pretrain, description_share=0, **rates)
        adapter = train_tiny_adapter(settings, tiny_examples, tmp_path / str(pretrain), epochs=4)
        accuracy[pretrain] = compute_concept_accuracy(
            tiny_base, adapter, filter_by_split(tiny_examples, "test")
        )
    assert accuracy[True] > accuracy[False] + 0.1


def test_train_sft_resumes_from_either_stage_to_same_adapter(
    tiny_bases, tiny_examples, tmp_path, capsys
):
    settings = make_sft_config(
        tiny_bases["smolvlm"], tower_first=True, language_images=192, evaluations=4
    )
    expected = load_file(
        train_tiny_adapter(settings, tiny_examples, tmp_path / "whole", epochs=4)
        / ADAPTER_WEIGHTS_FILENAME
    )
    interrupts, logged = [(20, "tower_train_loss"), (20, "train_loss")], []

    def log(step, metrics):
        if interrupts and step == interrupts[0][0] and interrupts[0][1] in metrics:
            del interrupts[0]
            logged.clear()  # each process logs to a new run
            raise KeyboardInterrupt
        logged.extend((name, step) for name in metrics if "validation" in name)

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train_tiny_adapter(settings, tiny_examples, tmp_path, epochs=4, log=log)
    resumed = train_tiny_adapter(settings, tiny_examples, tmp_path, epochs=4, log=log)
    torch.testing.assert_close(load_file(resumed / ADAPTER_WEIGHTS_FILENAME), expected)
    resumed_at = re.findall(r"(Resuming[ \w]*):[^\r]* (\d+)/24 \[00:00<\?", capsys.readouterr().err)
    assert set(resumed_at) >= {("Resuming tower", "18"), ("Resuming", "12")}
    assert logged == [
        *(("tower_validation_loss", step) for step in (6, 12, 18, 24)),
        *(("validation_loss", step) for step in (12, 24)),
    ]
    history = json.loads((tmp_path / "history.json").read_text())
    assert [(n, e["step"]) for e in history for n in e["metrics"] if "validation" in n] == logged


def test_language_stage_leaves_vision_encoder_unchanged(tiny_bases, tiny_examples, tmp_path):
    encoder_weights = []
    for image_count in (16, 64):
        settings = make_sft_config(
            tiny_bases["smolvlm"], tower_first=True, language_images=image_count
        )
        adapter = load_file(
            train_tiny_adapter(settings, tiny_examples, tmp_path / str(image_count), 1)
            / ADAPTER_WEIGHTS_FILENAME
        )
        encoder_weights.append({name: w for name, w in adapter.items() if "vision" in name})
    assert all(weight.any() for weight in encoder_weights[0].values())
    torch.testing.assert_close(*encoder_weights, rtol=0, atol=0)


def test_language_stage_learns_value_missing_from_first_targets(
    tiny_bases, tiny_examples, tmp_path
):
    base = tiny_bases["smolvlm"]
    settings = make_sft_config(base, tower_first=True, language_images=256, description_share=0)
    targets = verbalize_examples(tiny_examples, SCHEMA, TargetSettings(epochs=6), settings.sft)
    by_id = {example.id: example for example in tiny_examples}
    rare = next(iter(SCHEMA.groups["colour"].values))
    rare_ids = {
        e.id for e in filter_by_split(tiny_examples, "train") if e.annotation["colour"] == rare
    }
    others = [t for t in targets if t.id not in rare_ids and by_id[t.id].split == "train"]
    rare_targets = [t for t in targets if t.id in rare_ids][:16]
    held_out = [t for t in targets if by_id[t.id].split != "train"]
    targets = [*others[:256], *rare_targets, *others[256:], *held_out]
    train_sft(
        settings,
        SCHEMA,
        tiny_examples,
        targets,
        checkpoint_directory=tmp_path,
        output_directory=tmp_path,
        log=print,
    )
    vlm = make_trained_vlm(base, tmp_path / "adapter")
    test = [e for e in filter_by_split(tiny_examples, "test") if e.annotation["colour"] == rare]
    outputs = describe_examples(vlm.load_readout("one-pass"), test, vlm.image_settings, "").values()
    assert {select_most_probable_values(SCHEMA, output.logits)["colour"] for output in outputs} == {
        rare
    }


@pytest.mark.parametrize("disabled", [{"connector": False}, {"vision": "none"}])
def test_run_config_rejects_vision_pretraining_without_adapters(disabled):
    sections = make_sft_config("unused", tower_first=True).model_dump()
    sections["lora"] |= disabled
    with pytest.raises(LangCBMError, match=r"needs lora\.vision and lora\.connector"):
        SftRunConfig.parse(sections, "params.yaml")
