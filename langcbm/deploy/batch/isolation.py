"""Decodes images in a child process, so that one that kills its decoder cannot stop the job.

The parent sends one pickled request at a time, and the child replies with the preprocessed image.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from langcbm.images.preprocessing import ImageSettings
from langcbm.images.source import hash_source
from langcbm.prediction import Prediction
from langcbm.vlm.batching import PreprocessedImage, preprocess_source

if TYPE_CHECKING:  # the child process imports this module, and needs no model
    from langcbm.scoring.model import Model

_SIGKILL_RETURN_CODE = -9  # the return code after SIGKILL, which the OOM killer sends

MAX_CRASH_COUNT = 3
"""An image fails once it has ended this many new processes in a row. One kill may be unrelated."""


def partition_for_isolation(
    names: Sequence[str], isolated_names: Collection[str], in_flight_count: int
) -> tuple[list[str], list[str]]:
    """Split `names` into those to isolate and the others.

    Images are scored in order, so the first `in_flight_count` without an entry include all that
    the last run was decoding when it ended.
    """
    suspects = [name for name in names if name in isolated_names]
    others = [name for name in names if name not in isolated_names]
    return suspects + others[:in_flight_count], others[in_flight_count:]


def predict_isolated(model: "Model", paths: Sequence[Path]) -> Iterator[Prediction]:
    """`Model.stream`, with the images decoded one at a time outside this process."""
    batch_size = model.readout.batch_size
    with closing(IsolatedDecoder(model.bundle.manifest.image)) as decoder:
        for start in range(0, len(paths), batch_size):
            batch = [decoder.preprocess_file(path) for path in paths[start : start + batch_size]]
            yield from model.predict_preprocessed(batch)


def report_failure(path: Path, prediction: Prediction) -> None:
    """Print an isolated image's failure, since that image may have ended the last run."""
    if prediction.status == "failed":
        print(f"Cannot score {path}: {prediction.reason}.", file=sys.stderr)


class IsolatedDecoder:
    """Starts its child process on first use, and again after each crash."""

    def __init__(self, settings: ImageSettings) -> None:
        self._settings = settings
        self._process: subprocess.Popen[bytes] | None = None

    def preprocess_file(self, path: Path) -> PreprocessedImage:
        """Return what `preprocess_source` returns, or a failure if every attempt crashes.

        Raises:
            RuntimeError: if no child process starts, which the image did not cause.
        """
        return_code = 0
        for _ in range(MAX_CRASH_COUNT):
            if self._process is None:
                self._start_process()
            preprocessed: PreprocessedImage | None = self._send_request((path, self._settings))
            if preprocessed is not None:
                return preprocessed
            return_code = self.close()
        if return_code == _SIGKILL_RETURN_CODE:
            reason = "the system killed the process that decoded it, probably for lack of memory"
            return PreprocessedImage(hash_source(path), reason, reason_code="out_of_memory")
        cause = signal.strsignal(-return_code) if return_code < 0 else f"exit code {return_code}"
        reason = f"it crashes the decoder ({cause})"
        return PreprocessedImage(hash_source(path), reason, reason_code="unreadable")

    def close(self) -> int:
        """Close the child's input, which ends it, and return its return code."""
        process, self._process = self._process, None
        if process is None:
            return 0
        with suppress(BrokenPipeError):
            process.communicate()
        return process.wait()

    def _start_process(self) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if self._send_request(None) is None:
            raise RuntimeError(f"The decoder process did not start: return code {self.close()}.")

    def _send_request(self, request: tuple[Path, ImageSettings] | None) -> Any:
        """Return the reply, or None if the child has died. A None request is a readiness check."""
        assert self._process and self._process.stdin and self._process.stdout  # noqa: PT018
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            return None


def _serve_requests() -> None:
    # Without this the OOM killer may choose the parent, which holds the model.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a native codec may print
    with suppress(EOFError, BrokenPipeError), replies:
        while True:
            request = pickle.load(sys.stdin.buffer)
            pickle.dump(preprocess_source(*request) if request else True, replies)
            replies.flush()


if __name__ == "__main__":
    _serve_requests()
