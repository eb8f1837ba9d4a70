"""Images a second from batch scoring, `langcbm serve` and `mlflow models serve`.

Each runs alone, in a process of its own, on the same files. Loading the model and a first round of
requests are not timed. Each client sends one image, and the next as soon as it has its answer.
"""

import argparse
import base64
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import httpx

import langcbm
from langcbm.scoring.inputs import find_inputs

SendRequest = Callable[[httpx.Client, bytes], httpx.Response]


@dataclass(frozen=True)
class Run:
    descriptions: list[str | None]
    """None for a request that got an error."""
    seconds: float
    latencies: list[float]

    @property
    def rate(self) -> float:
        return (len(self.descriptions) - self.descriptions.count(None)) / self.seconds


def score_in_batches(uri: str, paths: list[Path], warm_up: int) -> Run:
    """The loop inside `langcbm score`. Without its start-up and its writing, it is a higher bar."""
    model = langcbm.load(uri)
    model.predict(paths[:warm_up])
    start = time.perf_counter()
    descriptions: list[str | None] = [prediction.description for prediction in model.stream(paths)]
    return Run(descriptions, time.perf_counter() - start, [])


def save_as_pyfunc(uri: str, directory: Path) -> None:
    from langcbm.pipeline.tracking.pyfunc import save_pyfunc
    from langcbm.scoring.bundle import Release

    bundle = langcbm.load(uri).bundle
    save_pyfunc(bundle, Release(name="bench", content_hash=bundle.manifest.content_hash), directory)


def post_to_langcbm(client: httpx.Client, file: bytes) -> httpx.Response:
    return client.post("/v1/predict", content=file)


def post_to_mlflow(client: httpx.Client, file: bytes) -> httpx.Response:
    records = [{"image": base64.b64encode(file).decode()}]
    return client.post("/invocations", json={"dataframe_records": records})


@contextmanager
def start_server(command: list[str]) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # MLflow starts `uvicorn` by name, as a child that only a signal to the whole group reaches.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (
        TemporaryFile("w+") as log,
        subprocess.Popen(
            [*command, f"--port={port}"],
            env=os.environ | {"PATH": path, "LANGCBM_TOKEN": ""},
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        try:
            while not is_healthy(client):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{command[0]} stopped:\n{log.read()}")
                time.sleep(0.5)
            yield client
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)


def is_healthy(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def run_load_test(
    command: list[str], send_request: SendRequest, files: list[bytes], clients: int
) -> Run:
    with start_server(command) as client, ThreadPoolExecutor(clients) as pool:

        def time_request(file: bytes) -> tuple[str | None, float]:
            start, description = time.perf_counter(), None
            with suppress(httpx.HTTPError):
                reply = send_request(client, file).raise_for_status()
                description = reply.json()["predictions"][0]["description"]
            return description, time.perf_counter() - start

        list(pool.map(time_request, files[:clients]))
        start = time.perf_counter()
        descriptions, latencies = zip(*pool.map(time_request, files), strict=True)
        return Run(list(descriptions), time.perf_counter() - start, list(latencies))


def print_run(name: str, run: Run, batch: Run) -> None:
    same = sum(a == b for a, b in zip(run.descriptions, batch.descriptions, strict=True))
    percentiles = statistics.quantiles(run.latencies, n=100, method="inclusive")
    print(
        f"{name}: {run.rate:.1f} images/s ({run.rate / batch.rate:.0%} of batch), "
        f"median {percentiles[49]:.2f} s, 99th percentile {percentiles[98]:.2f} s, "
        f"{run.descriptions.count(None)} errors, {same} descriptions as in batch"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    parser.add_argument("--requests", type=int, default=640)
    parser.add_argument("--clients", type=int, default=16)
    options = parser.parse_args()
    inputs, clients = find_inputs(options.images), options.clients
    paths = [inputs.root / name for name in islice(cycle(inputs.names), options.requests)]
    files = [path.read_bytes() for path in paths]

    with TemporaryDirectory() as pyfunc:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            process.submit(save_as_pyfunc, options.model, Path(pyfunc)).result()
            batch = process.submit(score_in_batches, options.model, paths, clients).result()
        print(f"{len(files)} images, {clients} clients\nBatch: {batch.rate:.1f} images/s")
        langcbm_run = run_load_test(
            ["langcbm", "serve", f"--model={options.model}"], post_to_langcbm, files, clients
        )
        print_run("langcbm serve", langcbm_run, batch)
        command = ["mlflow", "models", "serve", f"--model-uri={pyfunc}", "--env-manager=local"]
        mlflow_run = run_load_test(command, post_to_mlflow, files, clients)
        print_run("mlflow models serve", mlflow_run, batch)
    print(
        f"langcbm serve is {langcbm_run.rate / mlflow_run.rate:.2f} times as fast as "
        "mlflow models serve"
    )


if __name__ == "__main__":
    main()
