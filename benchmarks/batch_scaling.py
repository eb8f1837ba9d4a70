"""`langcbm score` against an instant fake VLM server: batch_scaling.py MODEL IMAGES

Gives the time and peak memory of a small and a large job, and how soon a job starts scoring.
MODEL is a directory whose `generate` readout passed the gate. The first 100 images are repeated.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

CHECKOUT = Path(__file__).parents[1]
COPY_MODEL_SCRIPT = (
    "import sys, tests.fake_vlm_server as s; s.copy_model_with_canaries(*sys.argv[1:])"
)


@dataclass(frozen=True)
class JobMeasurement:
    seconds: float
    cpu_seconds: float
    megabytes: float
    before_scoring: float


def link_samples(directory: Path, samples: list[Path], count: int) -> Path:
    for number in range(count):
        sample = samples[number % len(samples)]
        path = directory / f"study-{number // 1000:04}" / f"image-{number:07}{sample.suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.hardlink_to(sample)
    return directory


def measure_job(
    images: Path, count: int, model: Path, url: str, output_path: Path
) -> JobMeasurement:
    program = Path(sys.executable).with_name("langcbm")
    command = [program, "score", images, "--model", model, "--vlm-url", url, "--out", output_path]
    start = time.time()
    job = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(job.pid, 0)
    seconds = time.time() - start
    if status:
        sys.exit(f"The job on {images} failed.")
    record = json.loads(Path(f"{output_path}.run.json").read_bytes())
    if record["counts"]["scored"] + record["counts"]["review"] != count:
        sys.exit(f"The job on {images} did not score {count} files: {record['counts']}")
    scoring_start = datetime.fromisoformat(record["attempts"][0]["started"]).timestamp()
    return JobMeasurement(
        seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, scoring_start - start
    )


def print_scaling(
    work_directory: Path, samples: list[Path], url: str, sizes: list[int], suffix: str
) -> None:
    model = work_directory / "model"
    single_file_jobs = [
        measure_job(samples[0], 1, model, url, work_directory / f"one-{n}{suffix}")
        for n in range(5)
    ]
    median_seconds = statistics.median(job.seconds for job in single_file_jobs)
    print(f"One file, from launch to exit: {median_seconds:.2f} s")
    jobs = []
    for size in sizes:
        images = link_samples(work_directory / f"images-{size}", samples, size)
        jobs.append(
            job := measure_job(images, size, model, url, work_directory / f"{size}{suffix}")
        )
        print(
            f"{size:,} files: {job.seconds:.1f} s, {1000 * job.cpu_seconds / size:.2f} ms of CPU a "
            f"file, {job.megabytes:.0f} MB, scoring after {job.before_scoring:.2f} s",
            flush=True,
        )
    small, large = jobs
    print(
        f"{sizes[1] / sizes[0]:g} times the files: {large.seconds / small.seconds:.1f} times the "
        f"time, {large.megabytes / small.megabytes:.2f} times the memory"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--sizes", type=int, nargs=2, default=[10_000, 100_000])
    parser.add_argument("--format", choices=["csv", "jsonl", "parquet"], default="csv")
    arguments = parser.parse_args()
    files = sorted(path for path in arguments.images.rglob("*") if path.is_file())[:100]
    with TemporaryDirectory() as scratch:
        work_directory, model = Path(scratch), f"{scratch}/model"
        samples = [
            Path(shutil.copy(f, work_directory / f"{n}{f.suffix}")) for n, f in enumerate(files)
        ]
        copy_command = [
            sys.executable,
            "-c",
            COPY_MODEL_SCRIPT,
            str(arguments.model.resolve()),
            model,
        ]
        subprocess.run(copy_command, cwd=CHECKOUT, check=True)
        serve, pipe = [sys.executable, "-m", "tests.fake_vlm_server", model], subprocess.PIPE
        with subprocess.Popen(serve, cwd=CHECKOUT, stdin=pipe, stdout=pipe, text=True) as server:
            assert server.stdout is not None
            url = server.stdout.readline().strip()
            print_scaling(work_directory, samples, url, arguments.sizes, f".{arguments.format}")


if __name__ == "__main__":
    main()
