"""`langcbm score` against inference alone on decoded pixels: scoring_overhead.py MODEL IMAGES"""

import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import langcbm
from langcbm.images.decode import load_pixels
from langcbm.scoring.inputs import find_inputs


def time_command(model: str, images: Path) -> float:
    with TemporaryDirectory() as scratch:
        program, start = Path(sys.executable).with_name("langcbm"), time.perf_counter()
        options = ["--model", model, "--out", f"{scratch}/results.csv"]
        subprocess.run([program, "score", images, *options], check=True)
        return time.perf_counter() - start


def time_inference_loop(model_directory: str, files: list[Path]) -> float:
    model = langcbm.load(model_directory)
    pixels = np.stack([load_pixels(file, model.bundle.manifest.image) for file in files])
    readout, start = model.readout, time.perf_counter()
    for first in range(0, len(pixels), readout.batch_size):
        readout.describe_images(pixels[first : first + readout.batch_size])
    return time.perf_counter() - start


def main() -> None:
    model, inputs = sys.argv[1], find_inputs(Path(sys.argv[2]))
    files = [inputs.root / name for name in inputs.names]
    single_file_seconds, total_seconds = (
        time_command(model, files[0]),
        time_command(model, inputs.root),
    )
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    loop_seconds = time_inference_loop(model, files)
    print(f"Inference alone: {loop_seconds:.1f} s for {len(files)} images")
    print(
        f"langcbm score: {total_seconds:.1f} s ({total_seconds / loop_seconds - 1:+.0%}), "
        f"peak memory {peak:.2f} GB"
    )
    print(
        f"Less its {single_file_seconds:.1f} s on one file: "
        f"{total_seconds - single_file_seconds:.1f} s "
        f"({(total_seconds - single_file_seconds) / loop_seconds - 1:+.0%})"
    )


if __name__ == "__main__":
    main()
