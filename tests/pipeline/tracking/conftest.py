"""A project whose pipeline has run up to `register`, with a separate, empty MLflow store."""

import json
import runpy
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pytest

import langcbm
from langcbm.data.examples import filter_by_split, read_examples, write_examples
from langcbm.evaluation.comparison import VALIDATION_SNAPSHOT_FILENAME, ValidationSnapshot
from langcbm.evaluation.report import AdapterSelection
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.pipeline import paths
from langcbm.pipeline.tracking.registration import register_model
from langcbm.prediction import Prediction
from langcbm.scoring.bundle import (
    ADAPTER_DIRECTORY_NAME,
    CLASSIFIER_FILENAME,
    MANIFEST_FILENAME,
    read_manifest,
)
from langcbm.scoring.gate import GateSettings
from langcbm.scoring.metrics import Estimate
from langcbm.scoring.registry.store import PROJECT_DATABASE, create_database, open_store
from langcbm.training.descriptions import describe_examples, write_vlm_outputs

PARAMS = "name: cells\nlora: {rank: 4}\nclassifier: {c: 0.5}\ngate: {champion_margin: 0}\n"
SITES = ("North", "<b>A|B</b> *x*")


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    database = tmp_path_factory.mktemp("store") / "mlflow.db"
    create_database(database)
    return database


@pytest.fixture
def empty_project(tmp_path, monkeypatch, empty_database):
    root = tmp_path / "my project"
    (root / PROJECT_DATABASE).parent.mkdir(parents=True)
    shutil.copyfile(empty_database, root / PROJECT_DATABASE)
    (root / "dvc.yaml").touch()
    (root / paths.PARAMS).write_text(PARAMS + "card: {}\n")
    monkeypatch.chdir(root)
    # Set first, so that the variable is restored even if MLflow writes to it.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    return root


@pytest.fixture
def client(empty_project):
    with open_store() as store:
        return store.client


@pytest.fixture(scope="session")
def run_stage():
    return lambda name: runpy.run_path(
        str(PACKAGE_DATA_DIRECTORY / f"pipelines/{name}.py"), run_name="__main__"
    )


@pytest.fixture(scope="session")
def evaluated_outputs(tmp_path_factory, tiny_bundle, tiny_examples, run_stage):
    """The outputs up to `evaluate`, for patients with two images each."""
    examples = [
        replace(example, patient=f"MRN-{n // 2}", metadata={"Site": SITES[n % 2], "Sex": "F"})
        for n, example in enumerate(tiny_examples)
    ]
    with chdir(tmp_path_factory.mktemp("evaluated")):
        model = langcbm.load(shutil.copytree(tiny_bundle, paths.MODEL))
        write_examples(examples, paths.EXAMPLES)
        held_out = [example for example in examples if example.split != "train"]
        vlm_outputs = describe_examples(
            model.readout, held_out, model.bundle.manifest.image, "held out"
        )
        paths.DESCRIPTIONS.mkdir()
        write_vlm_outputs(vlm_outputs, paths.DESCRIPTIONS / f"{model.readout_name}.parquet")
        paths.PARAMS.write_text("card: {subgroups: [SITE]}")
        run_stage("evaluate")
        return paths.OUTPUTS.resolve()


@pytest.fixture
def project(empty_project, evaluated_outputs, tiny_bundle):
    shutil.copytree(evaluated_outputs, paths.OUTPUTS)
    shutil.copytree(tiny_bundle / ADAPTER_DIRECTORY_NAME, paths.SFT_ADAPTER)
    AdapterSelection(shipped="sft").write_json(paths.ADAPTER_SELECTION)
    history = [{"step": 1, "metrics": {"loss": 2.0}}, {"step": 5, "metrics": {"loss": 0.5}}]
    for path, content in {
        paths.SFT / "history.json": json.dumps(history).encode(),
        paths.CLASSIFIER / CLASSIFIER_FILENAME: (tiny_bundle / CLASSIFIER_FILENAME).read_bytes(),
        paths.CHECKS / "report.html": b"<p>All checks passed",
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return empty_project


@pytest.fixture
def export(project):
    """Rewrite outputs/model, so that its validation accuracy is approximately `score`."""
    original = read_manifest(paths.MODEL)

    def export(score, *, threshold_failures=()):
        estimate = Estimate(value=score, low=score - 0.05, high=score + 0.05)
        metrics = original.validation.model_copy(
            update={"concept_macro_f1": estimate, "label_accuracy": estimate}
        )
        record = original.readouts[original.readout].model_copy(
            update={"validation": metrics, "gate_failures": threshold_failures}
        )
        changes = {"readouts": {original.readout: record}}
        original.model_copy(update=changes).write_json(paths.MODEL / MANIFEST_FILENAME)
        examples = read_examples(paths.EXAMPLES)
        validation = filter_by_split(examples, "validation")
        correct_count = round(score * len(validation))
        predictions = [
            Prediction(
                "scored", label=e.label if n < correct_count else "other", concepts=e.annotation
            )
            for n, e in enumerate(validation)
        ]
        ValidationSnapshot.from_predictions(examples, predictions).write_json(
            paths.EVALUATION / VALIDATION_SNAPSHOT_FILENAME
        )

    return export


@pytest.fixture
def register_version(export):
    """Export a model, and register it."""

    def register_version(score, *, name="cells", margin=0, **manifest):
        export(score, **manifest)
        return register_model(name, GateSettings(champion_margin=margin))

    return register_version


@pytest.fixture(scope="session")
def images(tiny_images) -> list[Path]:
    return sorted(path for path in tiny_images.rglob("*") if path.suffix in {".png", ".jpg"})[:3]
