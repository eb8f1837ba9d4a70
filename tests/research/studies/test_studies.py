"""Every study on the tiny model. They share one cache, as they do in a project."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from langcbm.bottleneck.intervention_policies import INTERVENTION_POLICIES
from langcbm.data.examples import read_examples
from langcbm.data.targets import TargetSettings, verbalize_examples
from langcbm.errors import LangCBMError
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.pipeline import paths
from langcbm.pipeline.fingerprint import hash_sft_inputs
from langcbm.research.studies.adapters import build_sft_config, get_or_train_adapter
from langcbm.research.studies.cache import StudyCache
from langcbm.research.studies.comparisons import (
    choose_prompt,
    compare_models,
    compare_variants,
    format_model_title,
    measure_run,
    run_corruption_study,
)
from langcbm.research.studies.interventions import (
    compute_curves_by_mode,
    compute_curves_by_model,
    compute_curves_by_policy,
    score_leakage,
)
from langcbm.research.studies.project import StudyProject, Trial
from langcbm.research.studies.rereading import reread_after_corrections
from langcbm.research.studies.results import StudyResultSet, summarize_study
from langcbm.research.studies.text_models import CachedVlm
from langcbm.research.studies.weight_change import measure_weight_change
from langcbm.scoring.registry.store import open_store
from langcbm.training.sft.config import SftRunConfig
from langcbm.training.sft.train import train_sft
from langcbm.vlm.settings import ADAPTER_WEIGHTS_FILENAME
from tests.research.baselines.test_zero_shot_clip import make_clip
from tests.research.studies.tiny_project import create_project, override_settings, snapshot_cache
from tests.tiny import PROMPT


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory, tiny_bases, tiny_examples):
    return create_project(tmp_path_factory.mktemp("studied"), tiny_bases["smolvlm"], tiny_examples)


@pytest.fixture
def project(project_directory, monkeypatch):
    """The project, with its default run, the first row of Table 1, already cached."""
    monkeypatch.chdir(project_directory)
    compare_models(project := StudyProject.open())
    return project


def get_test_f1(row):
    return row.compute_mean_std("test", "concept_macro_f1").mean


def test_table_1_reports_metrics_sizes_and_costs(project):
    table = compare_models(project)
    ((run,),) = [row.runs for row in table.rows]
    assert run.test.concept_macro_f1.value > 0.7
    assert (run.validation.images, run.test.images) == (32, 24)
    assert (table.setup.validation_images, table.setup.test_images) == (32, 24)
    assert (run.cost.images_seen, run.cost.classifier_images) == (4 * 96, 64)
    assert run.cost.training_cpu_seconds > 0 < run.cost.reading_cpu_seconds


def test_additional_seed_adds_one_run_and_standard_deviation(project):
    before = snapshot_cache(project)
    (row,) = compare_models(override_settings(project, studies={"seeds": [0, 1]})).rows
    assert before["sft"] < snapshot_cache(project)["sft"]
    assert len(snapshot_cache(project)["sft"] - before["sft"]) == 1
    assert row.runs[0] == compare_models(project).rows[0].runs[0]
    assert row.runs[0].validation != row.runs[1].validation
    assert row.compute_mean_std("test", "label_accuracy").deviation is not None


def test_classifier_setting_changes_metrics_without_rebuilding_cache(project):
    before = snapshot_cache(project)
    regularized = compare_models(override_settings(project, classifier={"c": 1e-6}))
    assert snapshot_cache(project) == before
    assert regularized.rows[0].runs[0].test != compare_models(project).rows[0].runs[0].test


def test_larger_sample_describes_only_new_images(project, capsys):
    images = {"train": 70, "validation": 32, "test": 0}
    table = compare_models(override_settings(project, studies={"images": images}))
    assert "from image 1 of 6:" in capsys.readouterr().err
    assert (table.setup.split, table.rows[0].runs[0].test) == ("validation", None)


def test_pipeline_adapter_is_reused_only_if_inputs_match(project, tmp_path):
    trained, examples = get_or_train_adapter(project, Trial("sft")), read_examples(paths.EXAMPLES)
    config = project.parse_run_config(SftRunConfig)
    targets = verbalize_examples(
        examples, project.schema, TargetSettings.from_params("targets"), config.sft
    )
    shutil.copytree(trained.directory, paths.SFT_ADAPTER)
    paths.SFT_HASH.write_text(hash_sft_inputs(config, project.schema, examples, targets))
    try:
        fresh = replace(project, cache=StudyCache(tmp_path))
        copied = get_or_train_adapter(fresh, Trial("sft"))
        other = get_or_train_adapter(
            override_settings(fresh, targets={"max_images": 16}), Trial("sft")
        )
    finally:
        shutil.rmtree(paths.SFT)
    assert copied.cpu_seconds is None
    assert (copied.directory / ADAPTER_WEIGHTS_FILENAME).read_bytes() == (
        trained.directory / ADAPTER_WEIGHTS_FILENAME
    ).read_bytes()
    assert other.cpu_seconds > 0


def test_table_2_trains_each_variant_and_scores_same_images(project):
    before = snapshot_cache(project)["sft"]
    table = compare_variants(project)
    rows = {row.model: row.runs[0] for row in table.rows}
    assert list(rows) == list(project.settings.variants)
    assert {run.test.images for run in rows.values()} == {8}
    assert len(snapshot_cache(project)["sft"] - before) == len(snapshot_cache(project)["grpo"]) == 2
    assert [rows[name].cost.images_seen for name in ("zero-shot-vlm", "rl", "sft-then-rl")] == [
        0,
        8,
        8 + rows["sft"].cost.images_seen,
    ]
    assert (rows["sft"].cost.classifier_images, rows["rl"].cost.classifier_images) == (64, 16)


def test_runs_that_differ_only_in_text_reuse_vision_encoder(project, tmp_path):
    project = override_settings(project, sft={"tower_first": True}, targets={"max_images": 32})
    project = replace(project, cache=StudyCache(tmp_path))
    trials = [Trial("sft"), Trial("sft", prompt="User"), Trial("fixed-order")]
    adapters = [get_or_train_adapter(project, trial) for trial in trials]
    (encoder_entry,) = project.cache.get_namespace("towers").list_entries()
    sft_seconds = sum(
        entry.cpu_seconds for entry in project.cache.get_namespace("sft").list_entries()
    )
    assert sum(a.cpu_seconds for a in adapters) == pytest.approx(
        sft_seconds + 3 * encoder_entry.cpu_seconds
    )

    config, target_settings = build_sft_config(project, trials[-1])
    targets = verbalize_examples(project.examples, project.schema, target_settings, config.sft)
    inputs, standalone_directory = (
        (config, project.schema, project.examples, targets),
        tmp_path / "alone",
    )
    train_sft(
        *inputs,
        checkpoint_directory=standalone_directory,
        output_directory=standalone_directory,
        log=print,
    )
    shared = adapters[-1].directory
    assert (shared / ADAPTER_WEIGHTS_FILENAME).read_bytes() == (
        standalone_directory / "adapter" / ADAPTER_WEIGHTS_FILENAME
    ).read_bytes()
    assert (
        shared.with_name("history.json").read_text()
        == (standalone_directory / "history.json").read_text()
    )

    for other in (Trial("sft", seed=1), Trial("sft", corruption_fraction=0.5)):
        get_or_train_adapter(project, other)
    assert len(snapshot_cache(project)["towers"]) == 3


def test_order_variants_differ_only_in_sentence_order(project):
    (fixed_config, fixed_targets), (random_config, random_targets) = (
        build_sft_config(project, Trial(name)) for name in ("fixed-order", "random-order")
    )
    assert fixed_config == random_config
    assert fixed_config.sft.layout == "sentences"
    assert (fixed_targets.order, random_targets.order) == ("fixed", "random")


def test_warm_up_epochs_shorten_only_sft_before_rl(project):
    project = override_settings(project, studies={"warm_up_epochs": 0.1})
    lengths = [build_sft_config(project, Trial(name))[1].epochs for name in ("sft", "sft-then-rl")]
    assert lengths == [4, 0.1]


def test_choose_prompt_reads_no_test_image(project):
    project = override_settings(project, studies={"prompts": ["User", PROMPT]})
    without_test_images = [
        replace(e, image="gone.png") if e.split == "test" else e for e in project.examples
    ]
    selection = choose_prompt(replace(project, examples=without_test_images))
    scores = {
        row.title: row.compute_mean_std("validation", "concept_macro_f1").mean
        for row in selection.rows
    }
    assert list(scores) == [PROMPT, "User"]
    assert len({row.runs[0].cost for row in selection.rows}) == 2
    assert scores[selection.chosen] == max(scores.values())
    assert not any(".test." in name for name in summarize_study(selection))


def test_corrupted_annotations_lower_concept_f1(project):
    settings = {"corrupted_models": ["sft"], "corruption": [1, 0]}
    clean, noisy = run_corruption_study(override_settings(project, studies=settings)).points
    assert clean.row == compare_models(project).rows[0]
    assert get_test_f1(noisy.row) < get_test_f1(clean.row) - 0.2


def test_curves_start_at_table_accuracy_and_train_nothing(project):
    before = snapshot_cache(project)
    (curve,) = compute_curves_by_model(project).traces
    policies = {(t.policy, t.expert_accuracy): t for t in compute_curves_by_policy(project).traces}
    assert snapshot_cache(project) == before
    assert curve.accuracy[0] == compare_models(project).rows[0].compute_mean_std(
        "test", "label_accuracy"
    )
    assert len(curve.accuracy) == 1 + len(project.schema.groups)
    assert len(policies) == len(INTERVENTION_POLICIES) * 3
    assert policies["random", 1] == curve
    assert policies["random", 0.75].area.mean < curve.area.mean <= policies["oracle", 1].area.mean


def test_each_mode_has_curve_that_rises_with_corrections(project):
    curves = {curve.model: curve.accuracy for curve in compute_curves_by_mode(project).traces}
    assert list(curves) == list(project.settings.modes)
    assert curves["rl"][0].mean == 0 < curves["rl"][-1].mean  # its text is noise


def test_weight_change_equals_norm_of_lora_update(project):
    norms = {(c.model, c.part): c.norms for c in measure_weight_change(project).changes}
    assert len(norms) == 3 * 3
    assert [len(norms["sft", part]) for part in ("vision", "connector", "language")] == [2, 1, 2]
    weights = load_file(
        get_or_train_adapter(project, Trial("sft")).directory / ADAPTER_WEIGHTS_FILENAME
    )
    added = [
        2 * weights[name.replace("lora_A", "lora_B")].float() @ down.float()
        for name, down in weights.items()
        if "text_model.layers.1." in name and "lora_A" in name
    ]
    expected_norm = torch.cat([matrix.flatten() for matrix in added]).norm().item()
    assert norms["sft", "language"][1].mean == pytest.approx(expected_norm, rel=1e-4)
    assert norms["sft-then-rl", "language"][1].mean == pytest.approx(expected_norm, rel=0.1)


def test_rereading_scores_only_uncorrected_groups(project, monkeypatch):
    scored_group_counts = []

    def record_and_measure(schema, examples, predictions):
        scored_group_counts.extend(len(example.annotation) for example in examples)
        return measure_run(schema, examples, predictions)

    monkeypatch.setattr("langcbm.research.studies.rereading.measure_run", record_and_measure)
    project = override_settings(project, studies={"reread_images": 1})
    result, before = reread_after_corrections(project), snapshot_cache(project)
    assert len(project.schema.groups) == 3
    assert scored_group_counts == [2, 2, 2]
    assert [row.runs[0].validation.concept_accuracy.count for row in result.rows] == [1, 1, 1]
    assert result.setup.validation_images == 1
    assert reread_after_corrections(project) == result
    assert snapshot_cache(project) == before


def test_interrupted_description_keeps_finished_chunks(project, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("langcbm.research.studies.text_models._CHUNK_SIZE", 4)
    adapter, examples = get_or_train_adapter(project, Trial("sft")), project.examples[:10]
    vlm = CachedVlm.from_adapter(replace(project, cache=StudyCache(tmp_path)), adapter, "one-pass")
    with pytest.raises(LangCBMError, match=r"gone\.png"):
        vlm.describe_examples([*examples[:9], replace(examples[9], image="gone.png")])
    capsys.readouterr()
    assert len(vlm.describe_examples(examples)[0]) == 10
    assert "from image 1 of 2:" in capsys.readouterr().err


def test_baselines_with_same_encoder_reuse_one_run(project):
    project = override_settings(
        project, baselines={"frozen": True}, studies={"models": ["cbm-independent"]}
    )
    compare_models(project)
    before = snapshot_cache(project)
    fewer = {"train": 64, "validation": 16, "test": 12}
    more = override_settings(
        project,
        studies={"models": ["cbm-sequential-hard", "sft"], "images": fewer},
        baselines={"cem_concept_weight": 1},
    )
    assert [row.runs[0].test.images for row in compare_models(more).rows] == [12, 12]
    assert [curve.model for curve in compute_curves_by_model(more).traces] == [
        "cbm-sequential-hard",
        "sft",
    ]
    assert snapshot_cache(project) == before


def test_language_settings_do_not_retrain_baselines(project):
    project = override_settings(
        project, baselines={"frozen": True}, studies={"models": ["cbm-independent"]}
    )
    table, before = compare_models(project), snapshot_cache(project)
    tuned = override_settings(project, sft={"learning_rate": 0.5}, lora={"language": "none"})
    assert compare_models(tuned) == table
    assert snapshot_cache(project) == before


def test_baseline_title_names_non_default_encoder(project):
    encoder_settings = [
        {},
        {"frozen": True},
        {"backbone": "resnet"},
        {"backbone": "resnet", "frozen": True},
    ]
    assert [
        format_model_title(override_settings(project, baselines=settings), "cem")
        for settings in encoder_settings
    ] == [
        "CEM",
        "CEM (frozen tower)",
        "CEM (ResNet)",
        "CEM (frozen ResNet)",
    ]


def test_model_without_concepts_has_only_label_metrics(project, tmp_path):
    for part in make_clip(tmp_path):
        part.save_pretrained(tmp_path)
    studies = {"models": ["zero-shot-clip"], "seeds": [0, 1]}
    project = override_settings(project, clip={"model": str(tmp_path)}, studies=studies)
    table = compare_models(project)
    assert len(table.rows[0].runs) == 1
    assert "zero-shot-clip.test.label_accuracy" in summarize_study(table)
    assert not any("concept" in name for name in summarize_study(table))
    assert compute_curves_by_model(project).traces == ()


def test_leakage_study_scores_model_and_controls(project):
    # Labels that the concepts do not explain, or there would be nothing to leak.
    more = [replace(e, id=f"{e.id} again", split="test") for e in project.examples]
    examples = [replace(e, label="ab"[n % 2]) for n, e in enumerate([*project.examples, *more])]
    scores = {s.model: s for s in score_leakage(replace(project, examples=examples)).scores}
    assert [score.control for score in scores.values()] == [False, True, True]
    assert scores["built to leak"].score.mean > 0.5
    assert max(scores[name].score.mean for name in ("sft", "cannot leak")) < 0.3


def test_dvc_runs_study_only_on_request_and_logs_it(project, monkeypatch):
    def run_dvc(*arguments):
        command = [sys.executable, "-m", "dvc", *arguments]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
        return re.findall(r"Running stage '(?:\S+:)?(\w+)'", process.stdout)

    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    shutil.copytree(
        PACKAGE_DATA_DIRECTORY / "pipelines", "pipelines", ignore=shutil.ignore_patterns("dvc.lock")
    )
    shutil.copytree(
        PACKAGE_DATA_DIRECTORY / ".dvc", ".dvc", ignore=shutil.ignore_patterns("cache", "tmp")
    )
    subprocess.run(["git", "init", "-q"], check=True)
    paths.DATA.mkdir()
    studies, before = "pipelines/studies/dvc.yaml", snapshot_cache(project)

    default_stages = run_dvc("repro", "--dry", "--force")
    assert "train_sft" in default_stages
    assert not {*default_stages} & {*StudyResultSet.model_fields, "report"}
    *study_stages, last = run_dvc("repro", "--dry", "--force", studies)
    assert last == "report"
    assert {*study_stages} == {
        *StudyResultSet.model_fields,
        "fingerprint",
        "prepare",
        "verbalize",
        "validate",
    }

    assert run_dvc("repro", "-s", "fingerprint", f"{studies}:table1") == ["fingerprint", "table1"]
    assert snapshot_cache(project) == before
    assert StudyResultSet.from_directory(paths.STUDIES) == StudyResultSet(
        table1=(table := compare_models(project))
    )
    with open_store() as store:
        (run,) = store.client.search_runs(
            store.client.get_experiment_by_name("shapes").experiment_id
        )
    assert run.data.metrics["sft.test.concept_macro_f1"] == get_test_f1(table.rows[0])
