import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest

from langcbm import LangCBMError
from langcbm.evaluation.report import escape_metric_key
from langcbm.pipeline.tracking.runs import (
    GIT_COMMIT_TAG,
    GIT_DIRTY_TAG,
    get_git_tags,
    read_model_name,
)
from langcbm.pipeline.tracking.training_runs import track_training_run


def train(name, weights, metrics=None):
    directory = Path("trained")
    with track_training_run(name, "adapter", directory, {"lora": {"rank": 4}, "seed": None}) as log:
        log(3, metrics or {})
        directory.mkdir(exist_ok=True)
        (directory / "weights").write_text(weights)


def test_training_run_logs_parameters_and_metrics_without_changing_directory(client):
    train("cells", "a", {"sensitivity.<5": 0.25, "sensitivity.>5": 0.5})

    run = client.get_run(client.get_model_version("cells-adapter", "1").run_id)
    assert run.info.status == "FINISHED"
    assert run.data.params == {"lora.rank": "4", "seed": "None"}
    assert run.data.metrics == {
        f"sensitivity.{escape_metric_key('<5')}": 0.25,
        f"sensitivity.{escape_metric_key('>5')}": 0.5,
    }
    assert len(run.data.metrics) == 2
    assert [path.name for path in Path("trained").iterdir()] == ["weights"]


def test_each_content_hash_is_registered_once_per_name(client):
    quoted_name = "O'Neil \"x\" OR name LIKE '%'"
    for name, weights in [
        (quoted_name, "a"),
        (quoted_name, "b"),
        (quoted_name, "a"),
        ("other", "a"),
    ]:
        train(name, weights)

    versions = {(version.name, version.version) for version in client.search_model_versions()}
    assert versions == {
        (f"{quoted_name}-adapter", 1),
        (f"{quoted_name}-adapter", 2),
        ("other-adapter", 1),
    }


def test_failed_training_keeps_metrics_and_registers_nothing(client):
    def crash():
        with track_training_run("cells", "adapter", Path("trained"), {}) as log:
            log(1, {"loss": 2.0})
            raise MemoryError

    with pytest.raises(MemoryError):
        crash()

    [run] = client.search_runs([client.get_experiment_by_name("cells").experiment_id])
    assert (run.info.status, run.data.metrics) == ("FAILED", {"loss": 2.0})
    assert not client.search_model_versions()


def get_statuses(client):
    runs = client.search_runs([client.get_experiment_by_name("cells").experiment_id])
    return [run.info.status for run in reversed(runs)]


def test_next_training_ends_run_of_killed_process(client):
    def exit_without_cleanup():
        with track_training_run("cells", "adapter", Path("trained"), {}):
            os._exit(9)

    process = multiprocessing.get_context("fork").Process(target=exit_without_cleanup)
    process.start()
    process.join()
    assert get_statuses(client) == ["RUNNING"]

    train("cells", "a")
    train("cells", "b")
    assert get_statuses(client) == ["KILLED", "FINISHED", "FINISHED"]


@pytest.mark.parametrize(
    ("location", "expected"),
    [("s3://bucket/cells", r"s3://bucket/cells.*Install.*`boto3`"), ("params.yaml/x", "directory")],
)
def test_unwritable_artifact_location_fails_before_training(
    client, monkeypatch, location, expected
):
    monkeypatch.setitem(sys.modules, "boto3", None)
    client.create_experiment("cells", artifact_location=location)

    with pytest.raises(LangCBMError, match=f"Cannot use the MLflow artifact location.*{expected}"):
        train("cells", "a")
    assert not Path("trained").exists()
    assert get_statuses(client) == ["FAILED"]


def test_git_tags_reflect_commit_and_dirty_state(empty_project):
    def run_git(*arguments):
        identity = ["-c", "user.name=A", "-c", "user.email=a@example.org"]
        return subprocess.check_output(["git", *identity, *arguments], text=True).strip()

    run_git("init", "-q")
    assert get_git_tags() == {}

    run_git("add", ".")
    run_git("commit", "-qm", "First")
    Path("dvc.lock").touch()
    assert get_git_tags() == {GIT_COMMIT_TAG: run_git("rev-parse", "HEAD"), GIT_DIRTY_TAG: "false"}

    Path("params.yaml").write_text("name: other")
    assert get_git_tags()[GIT_DIRTY_TAG] == "true"


def test_read_model_name_keeps_text_and_rejects_separators(empty_project):
    Path("params.yaml").write_text("name: 007")
    assert read_model_name() == "007"

    Path("params.yaml").write_text("name: a/b")
    with pytest.raises(LangCBMError, match="no / or :"):
        read_model_name()
