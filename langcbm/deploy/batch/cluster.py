"""Scores on the workers of a Dask cluster. Only the client process writes the journal."""

import threading
import uuid
from collections import deque
from collections.abc import Collection, Generator, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from distributed import Client, Future, KilledWorker, wait

from langcbm.deploy.batch.isolation import partition_for_isolation, predict_isolated, report_failure
from langcbm.deploy.batch.job import ClusterUnavailableError, ModelProvenance
from langcbm.errors import LangCBMError, format_list
from langcbm.images.source import hash_source
from langcbm.loading import load_model
from langcbm.prediction import Prediction
from langcbm.scoring.model import Model
from langcbm.vlm.settings import InferenceConfig, VlmServerSettings

IMAGES_PER_TASK = 64
"""A multiple of the readouts' batch sizes, so that batches are the same as on one machine."""
TASKS_PER_WORKER = 2
MAX_TASK_RETRIES = 3
"""After `KilledWorker`. More than one, since Dask also counts a task queued on the same worker."""
CLUSTER_TIMEOUT_SECONDS = 60.0
"""Seconds to wait for the scheduler, or for a worker while there is none."""

_TaskResult = tuple[list[Prediction], InferenceConfig]

_model_lock = threading.Lock()


@dataclass(frozen=True)
class _WorkerModelSpec:
    """The model that a worker loads. Each worker reads the VLM's API key from its environment."""

    model: ModelProvenance
    directory: Path
    server: VlmServerSettings | None
    run_id: str
    """Differs for each run, so that a worker checks the VLM server again."""


@dataclass(frozen=True)
class _Task:
    names: list[str]
    is_isolated: bool
    """Whether the worker decodes in a child process, so that a crash does not kill the worker."""
    retry_count: int = 0


def score_on_cluster(
    address: str,
    requested_uri: str,
    model: Model,
    root: Path,
    names: list[str],
    isolated_names: Collection[str],
    *,
    after_crash: bool,
) -> Generator[tuple[str, Prediction, InferenceConfig], None, None]:
    """Yield each name with its prediction and its worker's configuration, in completion order.

    `isolated_names` are decoded in child processes of the workers. With `after_crash`, so are the
    images that the last run had in flight.

    Raises:
        ClusterUnavailableError: if the scheduler, every worker, or a worker's network share is
            lost.
    """
    run_id = uuid.uuid4().hex if model.server else ""
    model_spec = _WorkerModelSpec(
        ModelProvenance.from_model(requested_uri, model),
        model.bundle.directory,
        model.server,
        run_id,
    )
    try:
        with _connect(address) as client:
            client.wait_for_workers(1, timeout=CLUSTER_TIMEOUT_SECONDS)
            suspect_count = IMAGES_PER_TASK * _get_task_limit(client) if after_crash else 0
            suspects, others = partition_for_isolation(names, isolated_names, suspect_count)
            tasks = deque(
                _Task(group[start : start + IMAGES_PER_TASK], is_isolated=group is suspects)
                for group in (suspects, others)
                for start in range(0, len(group), IMAGES_PER_TASK)
            )
            for name, prediction, config in _run_tasks(client, model_spec, root, tasks):
                is_unreadable = prediction.sha256 is None and prediction.reason_code == "unreadable"
                if is_unreadable and hash_source(root / name):
                    raise ClusterUnavailableError(
                        f"A worker cannot read {root / name}. Each needs the inputs at that path."
                    )
                yield name, prediction, config
    except (OSError, CancelledError) as error:
        raise ClusterUnavailableError(f"The cluster at {address} failed: {error}") from error


def _connect(address: str) -> Client:
    try:
        return Client(address, timeout=CLUSTER_TIMEOUT_SECONDS)
    except ValueError as error:
        raise LangCBMError(f"{address} is no address such as tcp://HOST:8786: {error}") from error


def _get_task_limit(client: Client) -> int:
    return TASKS_PER_WORKER * len(client.nthreads())


def _run_tasks(
    client: Client, model_spec: _WorkerModelSpec, root: Path, tasks: deque[_Task]
) -> Iterator[tuple[str, Prediction, InferenceConfig]]:
    """The scheduler reassigns a dead worker's tasks, until one has killed too many workers."""
    running_tasks: dict[Future[_TaskResult], _Task] = {}
    while tasks or running_tasks:
        client.wait_for_workers(1, timeout=CLUSTER_TIMEOUT_SECONDS)
        for _ in range(min(_get_task_limit(client) - len(running_tasks), len(tasks))):
            task = tasks.popleft()
            running_tasks[client.submit(_score_task, model_spec, root, task, pure=False)] = task
        try:
            finished = wait(list(running_tasks), CLUSTER_TIMEOUT_SECONDS, "FIRST_COMPLETED").done
        except TimeoutError:
            continue
        for future in finished:
            if future.status == "lost":  # its worker died, and Dask is recomputing it
                continue
            task = running_tasks.pop(future)
            try:
                predictions, config = future.result()
            except KilledWorker as error:
                if task.retry_count == MAX_TASK_RETRIES:
                    raise ClusterUnavailableError(
                        f"Workers keep dying while they score {format_list(task.names, 3)}, "
                        "although they do not decode these images themselves. Read their logs."
                    ) from error
                tasks.appendleft(_Task(task.names, True, task.retry_count + 1))
                continue
            for name, prediction in zip(task.names, predictions, strict=True):
                if task.is_isolated:
                    report_failure(root / name, prediction)
                yield name, prediction, config


def _score_task(model_spec: _WorkerModelSpec, root: Path, task: _Task) -> _TaskResult:
    """Runs on a worker, whose threads share one model and must not use it concurrently."""
    paths = [root / name for name in task.names]
    with _model_lock:
        model = _load_worker_model(model_spec)
        predictions = predict_isolated(model, paths) if task.is_isolated else model.stream(paths)
        return list(predictions), model.inference_config


@lru_cache(maxsize=1)
def _load_worker_model(model_spec: _WorkerModelSpec) -> Model:
    """Prefer the job's model directory, so that a worker that sees it needs no registry."""
    location = (
        str(model_spec.directory) if model_spec.directory.is_dir() else model_spec.model.pinned
    )
    model = load_model(location, model_spec.server)
    if not model_spec.model.is_equivalent(loaded := ModelProvenance.from_model(location, model)):
        raise LangCBMError(
            f"A worker finds {loaded} at {location}, and the job uses {model_spec.model}."
        )
    return model
