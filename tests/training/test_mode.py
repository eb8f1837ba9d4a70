"""Stages that `training.mode` disables write their outputs without importing torch."""

import json
import subprocess
import sys

import pytest

from langcbm.bottleneck.judge.judge import read_judgments
from langcbm.data.examples import write_examples
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.pipeline import paths
from tests.tiny import SCHEMA

WITHOUT_HEAVY_IMPORTS = """
import runpy, sys
for script in sys.argv[1:]:
    runpy.run_path(script, run_name="__main__")
assert not {"torch", "mlflow", "sklearn"} & set(sys.modules)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, tiny_examples):
    monkeypatch.chdir(tmp_path)
    write_examples(tiny_examples, paths.EXAMPLES)

    def run(mode, *stages):
        params = (
            (PACKAGE_DATA_DIRECTORY / "params.yaml")
            .read_text()
            .replace("mode: sft", f"mode: {mode}")
        )
        params = params.replace("reward: judge", "reward: match")
        paths.PARAMS.write_text(params.replace("kind: distilled", "kind: matching"))
        scripts = [PACKAGE_DATA_DIRECTORY / "pipelines" / f"{stage}.py" for stage in stages]
        subprocess.run([sys.executable, "-c", WITHOUT_HEAVY_IMPORTS, *scripts], check=True)

    return run


def write_fake_adapter(adapter):
    adapter.mkdir(parents=True)
    (adapter / "weights").write_text(str(adapter))


def test_sft_mode_selects_sft_adapter_and_enabling_grpo_keeps_sft_inputs(run):
    write_fake_adapter(paths.SFT_ADAPTER)
    run("sft", "plan", "train_grpo", "choose_adapter")
    assert read_judgments(paths.JUDGMENTS, SCHEMA) == {}
    assert (paths.ADAPTER / "weights").read_text() == str(paths.SFT_ADAPTER)

    sft_enabled = paths.SFT_ENABLED.read_text()
    run("sft-then-rl", "plan")
    assert paths.SFT_ENABLED.read_text() == sft_enabled


def test_rl_mode_skips_sft_and_selects_grpo_adapter(run):
    write_fake_adapter(paths.GRPO_ADAPTER)
    run("rl", "plan", "train_sft", "choose_adapter")
    assert not paths.SFT_ADAPTER.exists()
    assert (paths.ADAPTER / "weights").read_text() == str(paths.GRPO_ADAPTER)
    assert json.loads(paths.ADAPTER_SELECTION_METRICS.read_text()) == {"adapter.grpo_ships": 1}
