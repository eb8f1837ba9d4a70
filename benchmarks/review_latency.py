"""How quickly the review page is answered: review_latency.py MODEL DIRECTORY [--rows N]

DIRECTORY gets results of random descriptions and probabilities, unless it has them from an earlier
run. The real commands then work on them. Times are those of the HTTP request, so they leave out
the browser's drawing. CPU time is the server's, and is a fair guide on a busy machine.
"""

import argparse
import math
import os
import random
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import httpx
import psutil
from PIL import Image
from text_to_label import sample_value

import langcbm
from langcbm.concepts.schema import ConceptValue, Group
from langcbm.deploy.batch.job import (
    InputProvenance,
    ModelProvenance,
    RunCounts,
    RunRecord,
    get_run_record_path,
)
from langcbm.deploy.server.auth import TOKEN_VARIABLE
from langcbm.hashing import hash_file, hash_text
from langcbm.review.corrections import get_corrections_path
from langcbm.scoring.metrics import PredictionFrequencies
from langcbm.scoring.model import Model
from langcbm.scoring.results import (
    ColumnTypes,
    ResultCell,
    columns,
    get_column_types,
    get_table_writer,
    row,
)
from langcbm.vlm.outputs import VlmOutput

COMMAND = Path(sys.executable).with_name("langcbm")
REPEATS = 50


def sample_probabilities(
    group: Group, answer: ConceptValue, rng: random.Random
) -> dict[str, float]:
    uncertainties = {value: 0.4 * rng.random() ** 8 for value in group.values}
    if not isinstance(answer, str):
        return {value: 1 - p if value in answer else p for value, p in uncertainties.items()}
    others = {
        value: p / len(uncertainties) for value, p in uncertainties.items() if value != answer
    }
    return others | {answer: 1 - sum(others.values())}


def generate_rows(model: Model, count: int, first_hash: str) -> Iterator[list[ResultCell]]:
    """One in ten is for review, and so is each below the threshold. Only the first has a file."""
    schema, rng = model.schema, random.Random(0)
    bottleneck = model.bundle.bottleneck(model.readout_name)
    min_confidence = model.validated_readout.thresholds.min_confidence or math.inf
    for start in range(0, count, 1000):
        numbers, groups = range(start, min(start + 1000, count)), schema.groups.items()
        stated = [{name: sample_value(group, rng) for name, group in groups} for _ in numbers]
        probabilities = [
            {n: sample_probabilities(g, annotation[n], rng) for n, g in groups}
            for annotation in stated
        ]
        predictions = bottleneck.predict_with_probabilities(
            [VlmOutput(schema.format_description(annotation)) for annotation in stated],
            probabilities,
        )
        for number, prediction in zip(numbers, predictions, strict=True):
            is_scored = number % 10 and (prediction.confidence or 0) >= min_confidence
            screened = (
                prediction if is_scored else replace(prediction, status="review", reason="unsure")
            )
            hashed = replace(screened, sha256=hash_text(str(number)) if number else first_hash)
            yield list(
                row(f"{number:07}.jpg", hashed, schema, model.version, model.content_hash).values()
            )


def write_results(model: Model, results: Path, count: int) -> None:
    directory = results.parent
    directory.mkdir(parents=True, exist_ok=True)
    Image.effect_noise((360, 363), 20).convert("RGB").save(first := directory / "0000000.jpg")
    kinds: ColumnTypes = get_column_types(columns(model.schema))
    get_table_writer(results)(results, kinds, generate_rows(model, count, hash_file(first)))
    RunRecord(
        results=results,
        results_sha256=hash_file(results),
        dicom_sr=None,
        fhir=None,
        input=InputProvenance(source=directory, root=directory, id_columns={}, content_hash=""),
        model=ModelProvenance.from_model(str(model.bundle.directory), model),
        counts=RunCounts(**dict.fromkeys(RunCounts.model_fields, 0) | {"inputs": count}),
        attempts=[],
        writing_seconds=0,
        finished=datetime.now(UTC),
        frequencies=PredictionFrequencies(),
        drift=[],
    ).write_json(get_run_record_path(results))


def get_cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


def time_requests(client: httpx.Client, server: psutil.Process, model: Model) -> None:
    def time_request(name: str, request: Callable[[int], httpx.Response]) -> None:
        used, times = get_cpu_seconds(server), []
        for number in range(REPEATS):
            times.append(1000 * request(number).raise_for_status().elapsed.total_seconds())
        cpu = 1000 * (get_cpu_seconds(server) - used) / REPEATS
        wall = f"median {statistics.median(times):.1f} ms, slowest {max(times):.0f} ms"
        print(f"{name}: {wall}, CPU {cpu:.1f} ms", flush=True)

    def post(number: int, action: str, **body: Any) -> httpx.Response:
        entry_ids.append(secrets.token_hex(8))
        sender = {
            "who": "benchmark",
            "model_hash": model.content_hash,
            "seen_entry_ids": entry_ids,
            "entry_id": entry_ids[-1],
        }
        return client.post(f"cases/{case_ids[number]}/{action}", json=sender | body)

    def query_queue(**query: Any) -> httpx.Response:
        viewer = {"tab_id": "benchmark", "who": "benchmark"}
        return client.post("queue", json=query | {"viewer": viewer})

    def find_case_ids(search: str) -> list[str]:
        return [item["id"] for item in query_queue(search=search).json()["page"]["items"]]

    entry_ids: list[str] = []
    case_ids = [find_case_ids(f"{number:07}.jpg")[0] for number in range(REPEATS)]
    first, label = model.schema.concepts[0], client.get("setup").json()["classes"][0]
    time_request("A page", lambda n: query_queue(page=30 * n))
    time_request("A filter", lambda n: query_queue(label=label, progress="open"))
    time_request("A search", lambda n: query_queue(search=f"{n:03}"))
    time_request("A case", lambda n: client.get(f"cases/{case_ids[n]}"))
    time_request("An image", lambda n: client.get(f"cases/{case_ids[0]}/picture"))
    time_request("An edit", lambda n: post(n, "say", said={f"concept.{first.group}": first.value}))
    # Each differs and matches no template, so that the extractor's encoder reads it.
    free = "On look {} I think that " + first.sentence.lower()
    time_request("A typed sentence", lambda n: post(n, "sentence", text=free.format(n)))


def time_review(results: Path, model: Model) -> None:
    start, command = time.perf_counter(), [COMMAND, "review", results, "--port", "0"]
    token = secrets.token_hex(16)
    environment = os.environ | {TOKEN_VARIABLE: token}
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            url = next(line for line in server.stdout if line.startswith("Review at")).split()[-1]
            with httpx.Client(base_url=f"{url}/api", timeout=600, trust_env=False) as client:
                client.headers["Authorization"] = f"Bearer {token}"
                client.get("setup").raise_for_status()
                seconds = time.perf_counter() - start
                print(f"Opening: {seconds:.1f} s, CPU {get_cpu_seconds(server):.1f} s", flush=True)
                time_requests(client, server, model)
            print(f"The server holds {server.memory_info().rss / 1e6:.0f} MB")
        finally:
            server.terminate()


def time_export(results: Path) -> None:
    start, output_path = time.perf_counter(), results.with_name("corrected.csv")
    process = subprocess.Popen([COMMAND, "export", results, "--out", output_path, "--overwrite"])
    *_, usage = os.wait4(process.pid, 0)
    seconds, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(f"Export: {seconds:.1f} s, CPU {cpu:.1f} s, at most {usage.ru_maxrss / 1e3:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, default=100_000)
    arguments = parser.parse_args()
    model = langcbm.load(arguments.model)
    name = f"random-{model.bundle.manifest.content_hash[:6]}-{arguments.rows}.csv"
    results = arguments.directory.resolve() / name
    if not get_run_record_path(results).exists():
        write_results(model, results, arguments.rows)
    get_corrections_path(results).unlink(missing_ok=True)
    size = f"{results.stat().st_size / 1e6:.0f} MB"
    print(f"{arguments.rows:,} rows of {len(model.schema.groups)} groups, {size}", flush=True)
    time_review(results, model)
    time_export(results)


if __name__ == "__main__":
    main()
