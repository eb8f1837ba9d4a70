from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from langcbm.bottleneck.extractor import open_extractor
from langcbm.evaluation.report import AdapterCandidate, AdapterScore, AdapterSelection
from langcbm.scoring.bundle import ADAPTER_DIRECTORY_NAME
from langcbm.scoring.metrics import Estimate
from langcbm.training.adapter_selection import compare_adapters
from langcbm.vlm.settings import ADAPTER_CONFIG_FILENAME, ADAPTER_WEIGHTS_FILENAME
from tests.tiny import SCHEMA
from tests.training_runs import make_trained_vlm


def make_candidate(readout, **metrics):
    def make_score(macro_f1, accuracy):
        f1, label = (Estimate(value=x, low=x - 0.1, high=x + 0.1) for x in (macro_f1, accuracy))
        return AdapterScore(concept_macro_f1=f1, label_accuracy=label)

    scores = {name.replace("_", "-"): make_score(*values) for name, values in metrics.items()}
    return AdapterCandidate(readout=readout, scores=scores)


@pytest.mark.parametrize("better", ["sft", "grpo"])
def test_compare_adapters_selects_better_adapter(
    better, tiny_bases, tiny_bundle, tiny_examples, tmp_path
):
    trained = tiny_bundle / ADAPTER_DIRECTORY_NAME
    (tmp_path / ADAPTER_CONFIG_FILENAME).write_bytes(
        (trained / ADAPTER_CONFIG_FILENAME).read_bytes()
    )
    save_file(
        {k: 0 * w for k, w in load_file(trained / ADAPTER_WEIGHTS_FILENAME).items()},
        tmp_path / ADAPTER_WEIGHTS_FILENAME,
    )
    vlms = {
        method: make_trained_vlm(tiny_bases["smolvlm"], trained if method == better else tmp_path)
        for method in ("sft", "grpo")
    }
    examples = [e if e.split == "validation" else replace(e, image="gone") for e in tiny_examples]
    readouts = ["one-pass-int8", "one-pass", "generate"]

    selection = compare_adapters(vlms, open_extractor(tiny_bundle, SCHEMA), examples, readouts, 32)

    assert (selection.shipped, selection.images) == (better, 32)
    assert selection.format_summary().startswith(f"The {better.upper()} adapter ships")
    metrics, worse = selection.to_metrics(), "sft" if better == "grpo" else "grpo"
    for metric in ("one-pass.concept_macro_f1", "generate.label_accuracy"):
        assert metrics[f"adapter.{worse}.{metric}"] < 0.9 < metrics[f"adapter.{better}.{metric}"]


def test_selection_compares_exported_readouts_and_prefers_sft_in_tie():
    sft = make_candidate("one-pass", one_pass=(0.8, 0.8), generate=(0.5, 0.5))
    better_at_generation = make_candidate("one-pass", one_pass=(0.79, 0.8), generate=(0.8, 0.85))
    generation_only = make_candidate("generate", one_pass=(0.2, 0.2), generate=(0.8, 0.85))

    assert (
        "SFT adapter ships: GRPO did worse"
        in AdapterSelection.from_candidates(sft, better_at_generation, 9).format_summary()
    )
    assert AdapterSelection.from_candidates(sft, generation_only, 9).shipped == "grpo"
    assert (
        "SFT adapter ships: GRPO did no better"
        in AdapterSelection.from_candidates(sft, sft, 9).format_summary()
    )
