import json
import re
import shutil
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

from langcbm import LangCBMError
from langcbm.concepts.schema import Schema
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.serialization import read_yaml
from langcbm.training.grpo import train as grpo
from langcbm.vlm.backbone import Backbone
from langcbm.vlm.settings import ADAPTER_CONFIG_FILENAME, ADAPTER_WEIGHTS_FILENAME
from tests import tiny, training_runs
from tests.tiny import IMAGE_SETTINGS, PROMPT

SCHEMA = Schema(groups={"colour": tiny.SCHEMA.groups["colour"]})


@pytest.fixture(scope="module")
def colour_examples(tiny_examples):
    return [replace(e, annotation={"colour": e.annotation["colour"]}) for e in tiny_examples]


@pytest.fixture(scope="module")
def warm_adapter(force_float32, tiny_bases, colour_examples, tmp_path_factory):
    """An SFT adapter that distinguishes the colours, but was trained on mostly wrong labels.

    Each image appears once with its colour and twice with the next one. The reward therefore starts
    low, while every image has correct samples to reinforce. The labels are about equally
    frequent, so GRPO gains little by favouring one of them for all images.
    """
    colours = list(SCHEMA.groups["colour"].values)

    def shift_colour(example, offset):
        index = (colours.index(example.annotation["colour"]) + offset) % len(colours)
        return {"colour": colours[index]}

    mislabelled = [
        replace(example, id=f"{example.id} {copy}", annotation=shift_colour(example, offset))
        for example in colour_examples
        for copy, offset in enumerate((0, 1, 1))
    ]
    config = training_runs.make_sft_config(
        tiny_bases["smolvlm"],
        layout="sentences",
        learning_rate=0.003,
        language_learning_rate=0.02,
        evaluations=1,
        validation_images=16,
    )
    return training_runs.train_tiny_adapter(
        config, mislabelled, tmp_path_factory.mktemp("warm"), 4, schema=SCHEMA
    )


@pytest.fixture
def run(tiny_bases, colour_examples, tmp_path):
    """Train for `step_count` steps, and return the history and the judgments."""

    def run(
        initial_adapter,
        step_count,
        *,
        base=tiny_bases["smolvlm"],
        directory=tmp_path,
        log=None,
        **overrides,
    ):
        params = read_yaml(PACKAGE_DATA_DIRECTORY / "params.yaml")
        tuned = {"reward": "match", "learning_rate": 0.002, "warmup": 0, "epochs": 99}
        config = grpo.GrpoRunConfig(
            **training_runs.make_sft_config(base).model_dump(exclude={"sft"}),
            grpo=params["grpo"] | tuned | {"max_images": 8 * step_count} | overrides,
            judge=params["judge"],
        )
        # Held-out images cannot be opened, so a run that touched one would fail.
        examples = [
            example if example.split == "train" else replace(example, image="gone")
            for example in colour_examples
        ]
        judgments = grpo.train_grpo(
            config,
            SCHEMA,
            examples,
            initial_adapter=initial_adapter,
            checkpoint_directory=directory / "checkpoints",
            output_directory=directory,
            log=log or (lambda *_, **__: None),
        )
        return json.loads((directory / "history.json").read_text()), judgments

    return run


def get_metric_series(history, name):
    return [entry["metrics"][name] for entry in history]


def test_train_grpo_starts_from_sft_adapter_and_updates_only_adapter(
    run, warm_adapter, tiny_bases, tmp_path, monkeypatch
):
    models, add_adapter = [], grpo.add_adapter
    monkeypatch.setattr(grpo, "add_adapter", lambda *a: models.append(add_adapter(*a)) or models[0])
    history, judgments = run(warm_adapter, 3)

    first, *later = get_metric_series(history, "kl")
    assert first == 0
    assert min(later) > 0
    assert history[0]["samples"].count("truth  ") == 8
    assert judgments == {}
    assert {path.name for path in (tmp_path / "adapter").iterdir()} == {
        ADAPTER_CONFIG_FILENAME,
        ADAPTER_WEIGHTS_FILENAME,
    }
    before, after = (
        load_file(warm_adapter / ADAPTER_WEIGHTS_FILENAME),
        load_file(tmp_path / "adapter" / ADAPTER_WEIGHTS_FILENAME),
    )
    assert before.keys() == after.keys()
    assert all(0 < (after[key] - before[key]).abs().max() < 0.01 for key in before)

    state = models[0].get_base_model().state_dict()
    reference = {
        f"base_model.model.{key.replace('.ref.', '.')}": weight
        for key, weight in state.items()
        if ".ref." in key
    }
    torch.testing.assert_close(reference, before, rtol=0, atol=0)
    base = {key.replace(".base_layer", ""): w for key, w in state.items() if "lora_" not in key}
    untouched = Backbone.load(tiny_bases["smolvlm"], PROMPT, IMAGE_SETTINGS).model.state_dict()
    torch.testing.assert_close(base, dict(untouched), rtol=0, atol=0)


def test_train_grpo_raises_mean_reward(run, warm_adapter):
    settings = {"batch_size": 16, "max_images": 16 * 20, "learning_rate": 0.0008, "skip_ties": True}
    rewards = get_metric_series(run(warm_adapter, 20, **settings)[0], "reward")
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.5


def test_skip_ties_does_not_change_update_without_kl_penalty(run, warm_adapter, tmp_path):
    adapters = []
    for skip in (False, True):
        directory = tmp_path / str(skip)
        history, _ = run(warm_adapter, 1, directory=directory, skip_ties=skip, beta=0)
        assert 0 < get_metric_series(history, "tied_share")[0] < 1
        adapters.append(
            load_file(directory / "checkpoints/checkpoint-1" / ADAPTER_WEIGHTS_FILENAME)
        )
    # Adam's first step is the sign of the gradient, which rounding can flip where that is tiny.
    unskipped, skipped = (
        torch.cat([w.flatten() for w in weights.values()]) for weights in adapters
    )
    assert ((unskipped - skipped).abs() < 1e-4).float().mean() > 0.97


def test_train_grpo_resumes_to_same_adapter_and_reuses_judgments(
    run, tiny_bases, tmp_path, monkeypatch
):
    """From the base model, with LLaVA. It generates noise, which only the judge can reward."""
    requests = []

    class FakeJudge:
        def __init__(self, settings, schema, saved_judgments):
            self.judgments = dict(saved_judgments or {})

        def match_statements(self, statements):
            new = [statement for statement in statements if statement not in self.judgments]
            requests.extend(new)
            self.judgments |= {s: ((SCHEMA.concepts[len(s) % 3], True),) for s in new}
            return self.judgments

    def interrupt(step, metrics, samples=""):
        if step == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(grpo, "open_judge", FakeJudge)
    settings = {"base": tiny_bases["llava"], "reward": "judge", "checkpoint_steps": 2}
    settings |= {"activation_checkpointing": True}
    history, judgments = run(None, 4, directory=tmp_path / "whole", **settings)
    assert get_metric_series(history, "kl")[0] == 0 < get_metric_series(history, "kl")[-1]
    with pytest.raises(KeyboardInterrupt):
        run(None, 4, log=interrupt, **settings)
    requests.clear()

    assert run(None, 4, **settings) == (history, judgments)
    assert 0 < len(requests) < len(judgments)
    adapters = [
        load_file(directory / "adapter" / ADAPTER_WEIGHTS_FILENAME)
        for directory in (tmp_path, tmp_path / "whole")
    ]
    torch.testing.assert_close(*adapters)


def test_resumed_run_keeps_sft_reference_and_logs_complete_history(
    run, warm_adapter, tmp_path, capsys
):
    expected = run(warm_adapter, 3, checkpoint_steps=2)
    shutil.rmtree(tmp_path / "checkpoints/checkpoint-3")
    logged = []

    def log(step, metrics, **samples):
        logged.append({"step": step, "metrics": metrics, **samples})

    assert run(warm_adapter, 3, checkpoint_steps=2, log=log) == expected
    assert re.search(r"Resuming: .* 2/3", capsys.readouterr().err)
    assert logged == expected[0]


def test_train_grpo_rejects_too_few_images_and_mismatched_adapter(run, warm_adapter, tiny_bases):
    with pytest.raises(LangCBMError, match="7 images, and a step takes 8"):
        run(warm_adapter, 1, max_images=7)
    with pytest.raises(LangCBMError, match="does not fit"):
        run(warm_adapter, 1, base=tiny_bases["llava"])
