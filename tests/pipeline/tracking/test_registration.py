import json
import shutil
from pathlib import Path

import pytest
from mlflow.client import MlflowClient

import langcbm
from langcbm import LangCBMError
from langcbm.evaluation.report import AdapterCandidate, AdapterScore, AdapterSelection
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.hashing import hash_directory
from langcbm.pipeline import paths
from langcbm.pipeline.tracking.registration import RegistrationResult
from langcbm.scoring.bundle import read_manifest
from langcbm.scoring.metrics import Estimate
from langcbm.scoring.registry.store import PROJECT_DATABASE
from langcbm.serialization import STUDY_SECTIONS, read_params
from tests.evaluation.card.reading import plain

GATE_FAILURES = ("Balanced accuracy is 50.00%, below the floor of 60.00%.",)


def get_aliases(client):
    return client.get_registered_model("cells").aliases


def test_register_records_components_metrics_and_artifacts(client, export, register_version):
    export(0.9)
    before = hash_directory(paths.OUTPUTS)
    registered = register_version(0.9)

    manifest, version = read_manifest(paths.MODEL), client.get_model_version("cells", "1")
    assert registered.uri == "models:/cells/1"
    assert hash_directory(paths.OUTPUTS) == before
    assert get_aliases(client) == {"candidate": 1}
    assert version.tags == {
        "gate": "passed",
        "content_hash": manifest.content_hash,
        "data_hash": manifest.data_hash,
        "adapter": "models:/cells-adapter/1",
        "adapter_run": client.get_model_version("cells-adapter", "1").run_id,
        "classifier": "models:/cells-classifier/1",
        "classifier_run": client.get_model_version("cells-classifier", "1").run_id,
    }
    assert version.description.startswith(f"Passed · {manifest.content_hash[:12]}")
    assert "## Passed the quality gate" in version.description

    run = client.get_run(version.run_id)
    assert run.data.metrics == json.loads((paths.EVALUATION / "metrics.json").read_text())
    assert {"lora.rank": "4", "classifier.c": "0.5"}.items() < run.data.params.items()
    assert not {key.split(".")[0] for key in run.data.params} & {"card", *STUDY_SECTIONS}
    files = Path("mlflow/artifacts", version.run_id, "artifacts")
    assert (files / "evaluation/plots/confusion.png").is_file()
    assert (files / "checks/report.html").read_text() == "<p>All checks passed"

    losses = client.get_metric_history(version.tags["adapter_run"], "loss")
    assert [(loss.step, loss.value) for loss in losses] == [(1, 2.0), (5, 0.5)]
    defaults = read_params(PACKAGE_DATA_DIRECTORY / "params.yaml")["classifier"]
    expected = {f"classifier.{key}": str(value) for key, value in (defaults | {"c": 0.5}).items()}
    assert client.get_run(version.tags["classifier_run"]).data.params == expected


def write_grpo_outputs(sft, grpo):
    """Write the outputs of the `sft-then-rl` stages, with these validation metrics."""

    def make_candidate(value):
        estimate = Estimate(value=value, low=value - 0.1, high=value + 0.1)
        score = AdapterScore(concept_macro_f1=estimate, label_accuracy=estimate)
        return AdapterCandidate(readout="generate", scores={"generate": score})

    paths.GRPO_ADAPTER.mkdir(parents=True, exist_ok=True)
    (paths.GRPO_ADAPTER / "weights").write_text(str(grpo))
    history = [{"step": 1, "metrics": {"reward": 0.5, "kl": 0}, "samples": "+1  It has a bar."}]
    (paths.GRPO / "history.json").write_text(json.dumps(history))
    AdapterSelection.from_candidates(make_candidate(sft), make_candidate(grpo), 48).write_json(
        paths.ADAPTER_SELECTION
    )


def test_register_records_both_adapters_whichever_is_selected(client, register_version):
    register_version(0.8)
    for grpo in (0.6, 0.7, 0.7):
        write_grpo_outputs(0.8, grpo)
        assert register_version(0.8).version == 1

    version, key = client.get_model_version("cells", "1"), "adapter.grpo.generate.label_accuracy"
    assert version.tags["adapter"] == version.tags["sft_adapter"] == "models:/cells-adapter/1"
    assert version.tags["grpo_adapter"] == "models:/cells-grpo-adapter/2"
    assert version.description.count("The SFT adapter ships: GRPO did worse") == 1
    for method in ("sft", "grpo"):
        run_id = version.tags[f"{method}_adapter_run"]
        assert (
            f"[{method.upper()} loss curves](#/experiments/1/runs/{run_id}/" in version.description
        )
    assert "|GRPO|generate (compared)|70.0% (60.0–80.0)|" in plain(version.description)
    assert [estimate.value for estimate in client.get_metric_history(version.run_id, key)] == [
        0.6,
        0.7,
    ]
    rejected_run = client.get_run(client.get_model_version("cells-grpo-adapter", "1").run_id)
    assert {"reward": 0.5, "kl": 0, key: 0.6}.items() < rejected_run.data.metrics.items()
    samples = Path(
        "mlflow/artifacts", rejected_run.info.run_id, "artifacts/samples/step-000001.txt"
    )
    assert samples.read_text() == "+1  It has a bar."

    client.delete_run(version.tags["grpo_adapter_run"])
    assert register_version(0.8).version == 1
    write_grpo_outputs(0.8, 0.9)
    grpo_version = client.get_model_version("cells", str(register_version(0.9).version))
    assert (
        grpo_version.tags["adapter"]
        == grpo_version.tags["grpo_adapter"]
        == "models:/cells-grpo-adapter/3"
    )


def test_registering_earlier_content_moves_candidate_alias_back(client, register_version):
    assert [register_version(score).version for score in (0.8, 0.9, 0.8)] == [1, 2, 1]
    assert get_aliases(client) == {"candidate": 1}
    assert len(client.search_model_versions()) == 4
    assert len(client.search_runs([client.get_experiment_by_name("cells").experiment_id])) == 4


def test_interrupted_registration_adds_exactly_one_version(client, register_version, monkeypatch):
    def kill(*_, **__):
        raise KeyboardInterrupt

    register_version(0.8)
    for call in ("log_artifacts", "create_model_version", "set_registered_model_alias"):
        with monkeypatch.context() as patch:
            patch.setattr(MlflowClient, call, kill)
            with pytest.raises(KeyboardInterrupt):
                register_version(0.9)

    assert register_version(0.9).version == 2
    assert get_aliases(client) == {"candidate": 2}


def test_register_recreates_deleted_versions_and_artifacts(client, register_version):
    register_version(0.9)
    client.delete_model_version("cells-adapter", "1")
    assert register_version(0.9).version == 1
    assert client.get_model_version("cells", "1").tags["adapter"] == "models:/cells-adapter/2"

    client.delete_experiment(client.get_experiment_by_name("cells").experiment_id)
    assert register_version(0.9).version == 1
    client.delete_model_version("cells", "1")
    assert register_version(0.9).version == 2

    shutil.rmtree("mlflow/artifacts")
    with pytest.raises(LangCBMError, match="lost its files"):
        langcbm.load("models:/cells/2")
    assert register_version(0.9).version == 3
    assert langcbm.load("models:/cells@candidate").version == "cells/3"


def test_register_repopulates_deleted_store(project, register_version, tmp_path):
    first = register_version(0.9)
    # This process keeps its connection to the old path, as a new `dvc repro` would not.
    project.rename(tmp_path / "clone")
    shutil.rmtree(PROJECT_DATABASE.parent)

    assert register_version(0.9) == first
    assert langcbm.load(first.uri).version == "cells/1"


def test_register_stage_reports_failed_gate_without_raising(client, export, run_stage, capsys):
    export(0.5, threshold_failures=GATE_FAILURES)
    run_stage("register")

    assert capsys.readouterr() == (
        f"Registered cells/1 (content hash {read_manifest(paths.MODEL).content_hash[:12]}).\n"
        "Its page, while `langcbm ui` runs: "
        "http://127.0.0.1:5000/#/models/cells/versions/1?workflowType=machine_learning\n"
        f"models:/cells/1 failed the quality gate, so it will not score:\n  {GATE_FAILURES[0]}\n",
        "",
    )
    assert RegistrationResult.read_json(paths.REGISTERED).gate_failures == GATE_FAILURES
    assert get_aliases(client) == {}
    assert client.get_model_version("cells", "1").tags["gate_failures"] == GATE_FAILURES[0]
