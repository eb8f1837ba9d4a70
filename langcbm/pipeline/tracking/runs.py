"""The records that training writes to MLflow: runs, their artifacts and registered models.

A project's runs belong to the experiment that has its model's name, and are tagged with the git
commit.
"""

import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, TypeVar

from mlflow.entities import LifecycleStage, Metric, Param
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from pydantic import Field

from langcbm.errors import LangCBMError
from langcbm.evaluation.report import escape_metric_key
from langcbm.pipeline import paths
from langcbm.scoring.registry.store import (
    MlflowStore,
    convert_artifact_errors,
    copy_without_modes,
    has_artifacts,
    ignore_error_code,
)
from langcbm.scoring.registry.versions import (
    CONTENT_HASH_TAG,
    find_registered_model,
    get_download_uri,
)
from langcbm.serialization import StrictModel, read_yaml

GIT_COMMIT_TAG = "mlflow.source.git.commit"
GIT_DIRTY_TAG = "mlflow.source.git.dirty"

EVALUATION_ARTIFACT_PATH = "evaluation"
"""The directory of the evaluation's files among the artifacts of a version's run."""

_MAX_KEY_LENGTH = 250

_Artifact = TypeVar("_Artifact", bound=StrictModel)


class StepRecord(StrictModel):
    """One step of a training run, and one entry of `history.json`."""

    step: int
    metrics: dict[str, float]
    samples: str = ""
    timestamp_ms: int = Field(default_factory=lambda: int(time.time() * 1000))
    """Fixed on creation, so that MLflow recognizes a metric that is sent twice."""


@dataclass(frozen=True)
class MlflowRun:
    store: MlflowStore
    id: str
    run_name: str
    artifact_uri: str

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self.log_steps([StepRecord(step=step, metrics=dict(metrics))])

    def log_steps(self, steps: Sequence[StepRecord]) -> None:
        batch = [
            Metric(_escape_key(name), value, record.timestamp_ms, record.step)
            for record in steps
            for name, value in record.metrics.items()
        ]
        self.store.client.log_batch(self.id, metrics=batch)
        for record in steps:
            if record.samples:
                self.log_text(record.samples, f"samples/step-{record.step:06}.txt")

    def log_text(self, text: str, artifact_path: str) -> None:
        with convert_artifact_errors(self.artifact_uri):
            self.store.client.log_text(self.id, text, artifact_path)

    def log_file(self, file: Path, artifact_directory: str | None = None) -> None:
        """Upload a copy, whose mode follows the umask: MLflow would keep the mode of `file`."""
        with TemporaryDirectory() as temporary_directory:
            copy = shutil.copyfile(file, Path(temporary_directory, file.name))
            with convert_artifact_errors(self.artifact_uri):
                self.store.client.log_artifact(self.id, str(copy), artifact_directory)

    def log_directory(self, directory: Path, artifact_directory: str) -> None:
        """Upload to a new `artifact_directory`. Only `log_file` replaces another user's files."""
        with TemporaryDirectory() as temporary_directory:
            copy_without_modes(directory, Path(temporary_directory))
            with convert_artifact_errors(self.artifact_uri):
                self.store.client.log_artifacts(self.id, temporary_directory, artifact_directory)

    def end(self, status: Literal["FINISHED", "FAILED", "KILLED"]) -> None:
        self.store.client.set_terminated(self.id, status)
        _get_run_id_path(self.run_name).unlink(missing_ok=True)


@contextmanager
def open_run(
    store: MlflowStore, name: str, run_name: str, params: Mapping[str, object]
) -> Iterator[MlflowRun]:
    """`start_run` for a block. The run is marked as failed if the block raises."""
    run = start_run(store, name, run_name, params)
    try:
        yield run
    except BaseException:
        with suppress(MlflowException):  # the next `start_run` ends it
            run.end("FAILED")
        raise
    run.end("FINISHED")


def start_run(
    store: MlflowStore, name: str, run_name: str, params: Mapping[str, object]
) -> MlflowRun:
    """Create a run with the nested `params` and the git commit, and verify that it accepts files.

    Raises:
        LangCBMError: if the run's artifact location cannot be written or listed.
    """
    end_abandoned_run(store, run_name)
    client, run_id_path = store.client, _get_run_id_path(run_name)
    info = client.create_run(
        _ensure_experiment(store, name), tags=get_git_tags(), run_name=run_name
    ).info
    run_id_path.parent.mkdir(parents=True, exist_ok=True)
    run_id_path.write_text(info.run_id)
    run = MlflowRun(store, info.run_id, run_name, info.artifact_uri)
    flat_params = list(_flatten_params(params))
    client.log_batch(run.id, params=flat_params)
    try:
        run.log_text("".join(f"{p.key}: {p.value}\n" for p in flat_params), "parameters.txt")
        with convert_artifact_errors(run.artifact_uri):
            client.list_artifacts(run.id)
    except LangCBMError as error:
        # This raises if the tracking server is down. Otherwise the artifact store has failed,
        # even if its error looks like an outage.
        run.end("FAILED")
        raise LangCBMError(str(error)) from error
    return run


def end_abandoned_run(store: MlflowStore, run_name: str) -> None:
    """Mark the project's previous run named `run_name` as killed, if it was never ended."""
    run_id_path = _get_run_id_path(run_name)
    if run_id_path.is_file() and (run_id := run_id_path.read_text()):
        with ignore_error_code("RESOURCE_DOES_NOT_EXIST"):  # it was in another store
            if run := find_run(store, run_id):
                run.end("KILLED")


def get_run(store: MlflowStore, run_id: str) -> MlflowRun:
    info = store.client.get_run(run_id).info
    return MlflowRun(store, info.run_id, info.run_name, info.artifact_uri)


def find_run(store: MlflowStore, run_id: str) -> MlflowRun | None:
    """Return the run, or None if it was deleted: MLflow rejects writes to a deleted run."""
    is_active = store.client.get_run(run_id).info.lifecycle_stage == LifecycleStage.ACTIVE
    return get_run(store, run_id) if is_active else None


def read_evaluation_artifact(
    store: MlflowStore, version: ModelVersion, filename: str, artifact_type: type[_Artifact]
) -> _Artifact | None:
    """Read a file of the version's evaluation, or return None if its run has none."""
    run_id, path = version.run_id, f"{EVALUATION_ARTIFACT_PATH}/{filename}"
    if not run_id or all(
        artifact.path != path
        for artifact in store.client.list_artifacts(run_id, EVALUATION_ARTIFACT_PATH)
    ):
        return None
    with TemporaryDirectory() as temporary_directory:
        return artifact_type.read_json(
            Path(store.client.download_artifacts(run_id, path, temporary_directory))
        )


def read_model_name(project_directory: Path = Path()) -> str:
    """Return the registry name: `name` in params.yaml, read as text so that `007` stays `007`."""
    name = read_yaml(project_directory / paths.PARAMS, as_text=True).get("name")
    if not isinstance(name, str) or not name.strip() or set(name) & set("/:"):
        raise LangCBMError(f"{paths.PARAMS}: `name` must be text with no / or : (got {name!r}).")
    return name


def ensure_registered_model(store: MlflowStore, name: str) -> None:
    """Create the registered model, or else verify that this user may write to it."""
    if model := find_registered_model(store, name):
        store.client.update_registered_model(name, model.description or "")
    else:
        with ignore_error_code("RESOURCE_ALREADY_EXISTS"):  # by a parallel DVC experiment
            store.client.create_registered_model(name)


def find_versions(store: MlflowStore, name: str, content_hash: str) -> Iterator[ModelVersion]:
    """Yield the versions of `name` with this content whose files still exist, oldest first."""
    # The name is compared here, because MLflow's filters cannot quote every name.
    versions = store.client.search_model_versions(f"tags.{CONTENT_HASH_TAG} = '{content_hash}'")
    for version in sorted(versions, key=lambda version: int(version.version)):
        if version.name == name and has_artifacts(store, get_download_uri(store, version)):
            yield version


def find_version_by_hash(store: MlflowStore, name: str, content_hash: str) -> ModelVersion | None:
    return next(find_versions(store, name, content_hash), None)


def get_git_tags() -> dict[str, str]:
    """Return tags for the commit and whether the work tree is dirty, or {} without a commit."""
    try:
        commit = _run_git("rev-parse", "--verify", "HEAD")
        # `dvc repro` rewrites dvc.lock as it goes, which would make every run look dirty.
        changes = _run_git("status", "--porcelain", "--", ".", ":!dvc.lock")
    except (OSError, subprocess.CalledProcessError):
        return {}
    return {GIT_COMMIT_TAG: commit, GIT_DIRTY_TAG: "true" if changes else "false"}


def _run_git(*arguments: str) -> str:
    process = subprocess.run(["git", *arguments], capture_output=True, check=True)
    return process.stdout.decode(errors="replace").strip()


def _get_run_id_path(run_name: str) -> Path:
    """Return the file that holds a run's id until it ends, even if its process is killed."""
    return paths.CHECKPOINTS / f"{_escape_key(run_name)}.run-id"


def _ensure_experiment(store: MlflowStore, name: str) -> str:
    experiment = store.client.get_experiment_by_name(name)
    if experiment is None:
        with ignore_error_code("RESOURCE_ALREADY_EXISTS"):  # by a parallel DVC experiment
            return str(store.client.create_experiment(name, artifact_location=store.artifact_root))
        return _ensure_experiment(store, name)
    # A deleted experiment keeps its name, so no new one can take it.
    if experiment.lifecycle_stage == LifecycleStage.DELETED:
        store.client.restore_experiment(experiment.experiment_id)
    return str(experiment.experiment_id)


def _flatten_params(params: Mapping[str, object], prefix: str = "") -> Iterator[Param]:
    for key, value in params.items():
        if isinstance(value, Mapping) and value:
            yield from _flatten_params(value, f"{prefix}{key}.")
        else:
            yield Param(_escape_key(f"{prefix}{key}"), str(value))


def _escape_key(name: str) -> str:
    """Escape each dot-separated component of a metric or parameter name."""
    return ".".join(map(escape_metric_key, name.split(".")))[:_MAX_KEY_LENGTH]
