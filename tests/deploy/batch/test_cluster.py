"""A real scheduler and two worker processes, all on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from distributed import Client
from distributed.system import MEMORY_LIMIT

from langcbm.deploy.batch import cluster
from langcbm.deploy.batch.job import ModelProvenance
from langcbm.errors import LangCBMError
from langcbm.loading import load_model
from langcbm.scoring.model import Model
from tests.deploy.batch.forks import mark_as_crashing

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def start_cluster(directory, worker_count, *worker_options):
    """Yield the scheduler's address, its process, and the workers' processes."""
    file, processes = directory / "scheduler.json", []

    def start_process(program, *options):
        command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *options, *LOOPBACK]
        environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(directory)}
        processes.append(subprocess.Popen([*command, "--scheduler-file", file], env=environment))

    try:
        start_process("scheduler", "--port", "0")
        for _ in range(worker_count):
            start_process("worker", *worker_options)
        deadline = time.monotonic() + 120
        while not (file.exists() and file.read_text().strip().endswith("}")):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        address = json.loads(file.read_text())["address"]
        with Client(address) as client:
            client.wait_for_workers(worker_count, timeout=120)
        yield address, processes[0], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture
def dask(server, tmp_path):
    with start_cluster(tmp_path, 2, "--no-nanny", "--nthreads", "2") as running_cluster:
        yield running_cluster


@pytest.mark.usefixtures("crashing_decoder")
def test_documented_worker_command_sets_resources_and_survives_fatal_image(job, tmp_path, capsys):
    manual = (Path(__file__).parents[3] / "docs/scoring.md").read_text().replace("\\\n", "")
    variables, options = re.search(r"(?m)^ +(.*) dask worker \S+ --host \S+ (.*)", manual).groups()
    environment = dict(pair.split("=") for pair in variables.split())
    for name, value in environment.items():
        job.monkeypatch.setenv(name, value)
    job.monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")
    job.add_images(12)
    mark_as_crashing(job.image_directory / "0005.png", signal.SIGKILL)

    with start_cluster(tmp_path, 1, *options.split()) as (address, *_), Client(address) as client:
        (worker,) = client.scheduler_info()["workers"].values()
        assert worker["memory_limit"] > 0.8 * MEMORY_LIMIT
        for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
            (thread_count,) = client.run(os.getenv, name).values()
            assert int(thread_count) == int(environment[name]) > 1
        assert job.score("--cluster", address) == 7

    assert "0005.png" in capsys.readouterr().err
    failed = [
        (row["path"], row["reason_code"]) for row in job.read_rows() if row["status"] == "failed"
    ]
    assert (failed, len(job.read_rows())) == ([("0005.png", "out_of_memory")], 12)


def test_job_survives_worker_loss_and_resumes_after_scheduler_loss(job, dask, monkeypatch):
    address, scheduler, workers = dask
    monkeypatch.setattr(cluster, "IMAGES_PER_TASK", 8)
    job.add_images(120)
    expected, server = job.score_uninterrupted(), job.server

    def score_and_kill(process):
        initial_count = server.described_count
        with ThreadPoolExecutor() as pool, monkeypatch.context() as patch:
            patch.delattr(Model, "inference_config")  # only the workers may load a back end
            killed = pool.submit(lambda: (job.wait_for_images(initial_count + 60), process.kill()))
            code = job.score("--cluster", address)
            killed.result()
        return code

    server.delay = 0.02
    assert score_and_kill(workers[0]) == 0
    assert job.output_path.read_bytes() == expected
    (worker_config,) = job.read_record().inference
    with Client(address) as client:
        assert list(
            client.run(lambda: cluster._load_worker_model.cache_info().misses).values()
        ) == [1]
    assert server.images.total() <= 120 + 2 * cluster.TASKS_PER_WORKER * cluster.IMAGES_PER_TASK

    job.output_path = job.output_path.with_name("second.csv")
    monkeypatch.setattr(cluster, "CLUSTER_TIMEOUT_SECONDS", 1.0)
    assert score_and_kill(scheduler) == 3
    monkeypatch.setenv("LANGCBM_VLM_CONCURRENCY", "3")
    assert job.score() == 0
    assert job.output_path.read_bytes() == expected
    assert len(job.read_record().attempts) == 2
    first_config, local_config = job.read_record().inference
    assert first_config == worker_config
    assert local_config.batch_size > worker_config.batch_size


def test_unreachable_scheduler_exits_as_unavailable(job, monkeypatch):
    monkeypatch.setattr(cluster, "CLUSTER_TIMEOUT_SECONDS", 0.2)
    job.add_images(1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert job.score("--cluster", f"tcp://127.0.0.1:{closed.getsockname()[1]}") == 3


def test_worker_rejects_different_model_at_same_path(model, other_model):
    expected_model = ModelProvenance.from_model(str(model), load_model(str(model)))
    with pytest.raises(LangCBMError, match="A worker finds model"):
        cluster._load_worker_model(cluster._WorkerModelSpec(expected_model, other_model, None, ""))
