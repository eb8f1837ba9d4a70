"""Tracking a training run, and registering the adapter or classifier that it produced.

Each such component is a separate registered model, to which a model version's tags refer.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal

from mlflow.entities.model_registry import ModelVersion
from pydantic import TypeAdapter

from langcbm.errors import LangCBMError, UnavailableError
from langcbm.evaluation.report import AdapterSelection, TrainingMethod
from langcbm.hashing import hash_directory
from langcbm.pipeline import paths
from langcbm.pipeline.tracking.runs import (
    MlflowRun,
    StepRecord,
    end_abandoned_run,
    ensure_registered_model,
    find_version_by_hash,
    open_run,
    start_run,
)
from langcbm.scoring.registry.store import MlflowStore, open_store
from langcbm.scoring.registry.versions import CONTENT_HASH_TAG

ComponentName = Literal["adapter", "grpo-adapter", "classifier"]

FLUSH_INTERVAL_SECONDS = 2.0

_MODEL_SECTIONS = ("vlm", "image", "augment", "lora")
# The output directory of each training stage, and the sections of params.yaml that it reads.
_COMPONENT_STAGES: Mapping[ComponentName, tuple[Path, Sequence[str]]] = {
    "adapter": (paths.SFT_ADAPTER, (*_MODEL_SECTIONS, "sft")),
    "grpo-adapter": (paths.GRPO_ADAPTER, (*_MODEL_SECTIONS, "grpo", "judge", "training")),
    "classifier": (paths.CLASSIFIER, ("classifier",)),
}
_ADAPTER_COMPONENTS: Mapping[TrainingMethod, ComponentName] = {
    "sft": "adapter",
    "grpo": "grpo-adapter",
}


@contextmanager
def track_training_run(
    name: str, component: ComponentName, directory: Path, params: Mapping[str, object]
) -> Iterator[Callable[..., None]]:
    """Yield `log(step, metrics, samples)`. On success, register `directory` as a version.

    The registered model is `<name>-<component>`. An outage of the store raises nothing. If it
    lasts until the block ends, the `register` stage records the run from `history.json`.

    Raises:
        LangCBMError: before the block, if the store or its artifact location rejects writes.
    """
    buffer = _BufferedRun(name, component, params)
    buffer.try_flush(UnavailableError)
    try:
        with buffer.flush_periodically():
            yield buffer.log_step
    except BaseException as error:
        # An error of the store must not mask the training error.
        with suppress(LangCBMError), open_store() as store:
            buffer.flush(store).end("FAILED" if isinstance(error, Exception) else "KILLED")
        raise
    try:
        with open_store(create=True) as store:
            run = buffer.flush(store)
            _register_component(run, name, component, directory)
            run.end("FINISHED")
    except LangCBMError as error:
        # To fail the stage here would make DVC discard its outputs.
        _print_warning(
            f"{directory} is saved, and the `register` stage will record it in MLflow. {error}"
        )


class _BufferedRun:
    """Buffers a run's steps, so that training neither waits for the store nor fails with it."""

    def __init__(self, name: str, component: ComponentName, params: Mapping[str, object]) -> None:
        self._name, self._component, self._params = name, component, params
        self._run: MlflowRun | None = None
        self._steps: list[StepRecord] = []
        self._last_error: Exception | None = None

    def log_step(self, step: int, metrics: Mapping[str, float], samples: str = "") -> None:
        self._steps.append(StepRecord(step=step, metrics=dict(metrics), samples=samples))

    def flush(self, store: MlflowStore) -> MlflowRun:
        """Start the run if necessary, and send the buffered steps. A failure keeps them."""
        if self._run is None:
            ensure_registered_model(store, f"{self._name}-{self._component}")
            self._run = start_run(store, self._name, self._component, self._params)
        # The training thread only appends, so the slice is stable.
        steps = self._steps[:]
        self._run.log_steps(steps)
        del self._steps[: len(steps)]
        return self._run

    def try_flush(self, tolerated_error: type[Exception]) -> None:
        """Flush, and print one message when `tolerated_error` starts and one when it stops."""
        try:
            with open_store(create=True) as store:
                self.flush(store)
        except tolerated_error as error:
            if type(error) is not type(self._last_error):
                _print_warning(f"Training continues, and its metrics will be sent later. {error}")
            self._last_error = error
        else:
            if self._last_error:
                _print_warning("The MLflow store is available again, and has all metrics so far.")
            self._last_error = None

    @contextmanager
    def flush_periodically(self) -> Iterator[None]:
        stop_event = threading.Event()

        def flush_until_stopped() -> None:
            while not stop_event.wait(FLUSH_INTERVAL_SECONDS):
                if self._steps:
                    self.try_flush(Exception)
                    if self._run is None and not isinstance(self._last_error, UnavailableError):
                        return  # the store rejects the run, so each retry would add a failed one

        thread = threading.Thread(target=flush_until_stopped, name="mlflow-flush", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()


def _register_component(
    run: MlflowRun, name: str, component: ComponentName, directory: Path
) -> None:
    """Upload `directory` to `run`, and add a version unless one has the same content."""
    client, model, content_hash = run.store.client, f"{name}-{component}", hash_directory(directory)
    client.set_tag(run.id, CONTENT_HASH_TAG, content_hash)
    run.log_directory(directory, component)
    if find_version_by_hash(run.store, model, content_hash) is None:
        source = f"{run.artifact_uri}/{component}"
        client.create_model_version(model, source, run.id, {CONTENT_HASH_TAG: content_hash})


def build_component_tags(
    store: MlflowStore, name: str, params: Mapping[str, object], selection: AdapterSelection
) -> dict[str, str]:
    """Return tags with each component's version and run. `adapter` is the selected adapter."""
    components: dict[str, ComponentName] = {
        "adapter": _ADAPTER_COMPONENTS[selection.shipped],
        **{f"{method}_adapter": _ADAPTER_COMPONENTS[method] for method in selection.candidates},
        "classifier": "classifier",
    }
    tags: dict[str, str] = {}
    for key, component in components.items():
        version = _ensure_component_version(store, name, component, params)
        tags[key] = f"models:/{version.name}/{version.version}"
        tags[f"{key}_run"] = str(version.run_id)
    return tags


def _ensure_component_version(
    store: MlflowStore, name: str, component: ComponentName, params: Mapping[str, object]
) -> ModelVersion:
    """Register the component if it is missing: DVC skips a stage even if the store is new."""
    end_abandoned_run(store, component)
    directory, sections = _COMPONENT_STAGES[component]
    find_version = partial(
        find_version_by_hash, store, f"{name}-{component}", hash_directory(directory)
    )
    if (version := find_version()) is None:
        stage_params = {section: params[section] for section in sections if section in params}
        ensure_registered_model(store, f"{name}-{component}")
        with open_run(store, name, component, stage_params) as run:
            run.log_steps(_read_history(directory) if component != "classifier" else [])
            _register_component(run, name, component, directory)
        version = find_version()
    if version is None:
        raise LangCBMError(f"{directory} holds no {component}. Run `dvc pull` or `dvc repro`.")
    return version


def _read_history(adapter_directory: Path) -> list[StepRecord]:
    content = adapter_directory.with_name("history.json").read_bytes()
    return TypeAdapter(list[StepRecord]).validate_json(content)


def _print_warning(message: str) -> None:
    print(f"\n{message}", file=sys.stderr, flush=True)
