import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from langcbm import LangCBMError
from langcbm.concepts.schema import Schema
from langcbm.data.examples import filter_by_split, write_examples
from langcbm.training.descriptions import describe_examples
from langcbm.training.trainer import find_last_checkpoint, prepare_checkpoint_directory
from langcbm.vlm.settings import ADAPTER_WEIGHTS_FILENAME
from tests.tiny import SCHEMA
from tests.training_runs import make_sft_config, make_trained_vlm, train_tiny_adapter


def compute_exact_match_rate(vlm, name, examples):
    outputs = describe_examples(vlm.load_readout(name), examples, vlm.image_settings, name)
    assert all(output.finished for output in outputs.values())
    return sum(
        sorted(vlm.schema.split_statements(outputs[example.id].description))
        == sorted(
            concept.sentence for concept in vlm.schema.get_stated_concepts(example.annotation)
        )
        for example in examples
    ) / len(examples)


# LLaVA only: the list-style test and the pipeline tests train SmolVLM.
@pytest.mark.parametrize(
    ("settings", "readouts"),
    [
        ({"layout": "sentences", "optimizer": "adamw", "learning_rate": 0.002}, ["generate"]),
        ({"description_share": 0.5, "tower_first": True}, ["generate", "one-pass"]),
    ],
    ids=["sentences", "one-pass"],
)
def test_train_sft_learns_concepts_and_eos(tiny_bases, tiny_examples, tmp_path, settings, readouts):
    tiny_base = tiny_bases["llava"]
    adapter = train_tiny_adapter(
        make_sft_config(tiny_base, **settings), tiny_examples, tmp_path, epochs=30
    )
    vlm = make_trained_vlm(tiny_base, adapter)
    for name in readouts:
        assert compute_exact_match_rate(vlm, name, filter_by_split(tiny_examples, "test")) >= 0.9


def test_train_sft_learns_list_style_with_activation_checkpointing(
    tiny_bases, tiny_examples, tmp_path
):
    colour = {"template": "{value}", "values": list(SCHEMA.groups["colour"].values)}
    bar = {"kind": "yes-no", "values": {"yes": {"sentence": "bar"}, "no": {"sentence": "no bar"}}}
    schema = Schema(list_lead="It has", groups={"colour": colour, "bar": bar})
    settings = make_sft_config(
        tiny_bases["smolvlm"], activation_checkpointing=True, tower_first=True
    )
    adapter = train_tiny_adapter(settings, tiny_examples, tmp_path, schema=schema)
    vlm = make_trained_vlm(tiny_bases["smolvlm"], adapter, schema)
    for name in ("generate", "one-pass"):
        assert compute_exact_match_rate(vlm, name, filter_by_split(tiny_examples, "test")) >= 0.9


def test_generate_marks_untrained_output_as_unfinished(tiny_base, tiny_examples, tmp_path):
    config = make_sft_config(tiny_base, learning_rate=1e-9, language_learning_rate=1e-9)
    vlm = make_trained_vlm(
        tiny_base, train_tiny_adapter(config, tiny_examples, tmp_path, epochs=0.2)
    )
    outputs = describe_examples(
        vlm.load_readout("generate"), tiny_examples[:4], vlm.image_settings, "generate"
    )
    assert not all(output.finished for output in outputs.values())


@pytest.mark.parametrize("tower_first", [False, True])
def test_train_sft_writes_no_adapter_after_divergence(
    tiny_bases, tiny_examples, tmp_path, tower_first
):
    settings = make_sft_config(tiny_bases["smolvlm"], learning_rate=1e30, tower_first=tower_first)
    with pytest.raises(LangCBMError, match="never finite"):
        train_tiny_adapter(settings, tiny_examples, tmp_path, epochs=1)
    assert not (tmp_path / "adapter").exists()


def test_train_sft_resumes_after_interrupt_to_same_adapter(
    tiny_bases, tiny_examples, tmp_path, capsys
):
    settings = make_sft_config(tiny_bases["smolvlm"], evaluations=4)
    expected = load_file(
        train_tiny_adapter(settings, tiny_examples, tmp_path / "whole", epochs=4)
        / ADAPTER_WEIGHTS_FILENAME
    )

    def interrupt(step, metrics):
        if step == 20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_tiny_adapter(settings, tiny_examples, tmp_path, epochs=4, log=interrupt)
    # A kill can also leave the newest checkpoint half written.
    (tmp_path / "checkpoints/checkpoint-18/trainer_state.json").write_text('{"global_')
    logged = []
    resumed = train_tiny_adapter(
        settings, tiny_examples, tmp_path, epochs=4, log=lambda *e: logged.append(e)
    )
    assert re.search(r"Resuming: .* 12/24", capsys.readouterr().err)
    torch.testing.assert_close(load_file(resumed / ADAPTER_WEIGHTS_FILENAME), expected)
    history = json.loads((tmp_path / "history.json").read_text())
    assert [e["step"] for e in history if "validation_loss" in e["metrics"]] == [6, 12, 18, 24]
    assert logged == [(entry["step"], entry["metrics"]) for entry in history]


def test_prepare_checkpoint_directory_deletes_checkpoints_of_other_inputs(tmp_path):
    stale = prepare_checkpoint_directory(tmp_path, "a" * 64) / "checkpoint-5"
    stale.mkdir(parents=True)
    (stale / "trainer_state.json").write_text('{"global_step": 5}')
    assert find_last_checkpoint(prepare_checkpoint_directory(tmp_path, "a" * 64)) == str(stale)
    assert find_last_checkpoint(prepare_checkpoint_directory(tmp_path, "b" * 64)) is None
    assert not stale.exists()


def test_train_sft_stops_early_and_keeps_best_adapter(tiny_bases, tiny_examples, tmp_path):
    def mislabel(example):
        flipped = {"bar": "no" if example.annotation["bar"] == "yes" else "yes"}
        return example if example.split == "train" else replace(example, annotation=flipped)

    settings = make_sft_config(
        tiny_bases["smolvlm"], evaluations=20, patience=2, description_share=0
    )
    adapter = train_tiny_adapter(
        settings, [mislabel(example) for example in tiny_examples], tmp_path
    )
    rows = (tmp_path / "validation_loss.csv").read_text().split()[1:]
    losses = {int(step): float(loss) for step, loss in (row.split(",") for row in rows)}
    best = min(losses, key=losses.get)
    assert list(losses)[-3] == best
    assert max(losses) < 120
    best_weights = load_file(tmp_path / f"checkpoints/checkpoint-{best}" / ADAPTER_WEIGHTS_FILENAME)
    torch.testing.assert_close(load_file(adapter / ADAPTER_WEIGHTS_FILENAME), best_weights)


def test_train_sft_keeps_two_processes_in_sync(tiny_bases, tiny_examples, tmp_path):
    """The multi-GPU code path, on two CPU processes. LLaVA leaves some layers unused."""
    write_examples(tiny_examples, tmp_path / "examples.parquet")
    (tmp_path / "run.py").write_text(f"""
import os, torch, transformers
from pathlib import Path
from langcbm.data.examples import read_examples
from langcbm.training.sft import train as sft
from tests.training_runs import make_sft_config, train_tiny_adapter

directory, models, add_adapter = Path({str(tmp_path)!r}), [], sft.add_adapter
sft.add_adapter = lambda *args: models.append(add_adapter(*args)) or models[0]
transformers.Trainer._load_best_model = lambda self: None  # it would hide a mismatch
settings = make_sft_config({str(tiny_bases["llava"])!r}, tower_first=True)
train_tiny_adapter(settings, read_examples(directory / "examples.parquet"), directory, epochs=1)
torch.save(models[0].state_dict(), directory / f"{{os.environ['RANK']}}.pt")
""")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": ".", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, *launch, tmp_path / "run.py"], check=True, env=environment)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert any(weight.any() for name, weight in first.items() if "lora_B" in name)
    assert (tmp_path / "validation_loss.csv").read_text().split()[-1].startswith("6,")
