"""An on-disk cache of training runs and VLM outputs, keyed by input hash, shared by all studies."""

import gc
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread
from typing import Literal

from filelock import FileLock

from langcbm.files import atomic_write, commit_path
from langcbm.serialization import StrictModel
from langcbm.vlm.hardware import release_cached_memory

CHECKPOINT_DIRECTORY_NAME = "checkpoints"
"""The only subdirectory of an entry that is kept when an interrupted build is retried."""
_RECEIPT_FILENAME = "receipt.json"
_RECORD_INTERVAL_SECONDS = 10


class _Receipt(StrictModel):
    """An entry's commit marker, with the CPU time of all attempts to build it."""

    version: Literal[1] = 1
    cpu_seconds: float


@dataclass(frozen=True)
class StudyCacheEntry:
    directory: Path
    cpu_seconds: float


@dataclass(frozen=True)
class StudyCache:
    root: Path

    def get_namespace(self, name: str) -> "StudyCache":
        return StudyCache(self.root / name)

    def has_entry(self, key: str) -> bool:
        return (self._get_directory(key) / _RECEIPT_FILENAME).exists()

    def list_entries(self) -> list[StudyCacheEntry]:
        return [
            _read_entry(receipt.parent)
            for receipt in sorted(self.root.glob(f"*/{_RECEIPT_FILENAME}"))
        ]

    def get_or_build(self, key: str, build: Callable[[Path], object]) -> StudyCacheEntry:
        """Return the entry for `key`. If it is absent, `build` first writes it into a directory."""
        directory = self._get_directory(key)
        directory.mkdir(parents=True, exist_ok=True)
        # A study in another process that needs the same entry blocks here.
        with FileLock(directory.with_suffix(".lock")):
            if not self.has_entry(key):
                checkpoint_directory = directory / CHECKPOINT_DIRECTORY_NAME
                for stale_path in set(directory.iterdir()) - {checkpoint_directory}:
                    shutil.rmtree(stale_path) if stale_path.is_dir() else stale_path.unlink()
                pending_receipt = checkpoint_directory / "spent.json"
                with _record_cpu_time(pending_receipt):
                    build(directory)
                commit_path(pending_receipt, directory / _RECEIPT_FILENAME)
                shutil.rmtree(checkpoint_directory)
                free_memory()
        return _read_entry(directory)

    def _get_directory(self, key: str) -> Path:
        return self.root / key[:16]


def free_memory() -> None:
    """Collect garbage, since a trainer and its model form a reference cycle, and release it."""
    gc.collect()
    release_cached_memory()


def _read_entry(directory: Path) -> StudyCacheEntry:
    return StudyCacheEntry(directory, _Receipt.read_json(directory / _RECEIPT_FILENAME).cpu_seconds)


@contextmanager
def _record_cpu_time(path: Path) -> Iterator[None]:
    """Periodically add the CPU time to `path`, so that killed attempts are counted too."""
    previous_seconds = _Receipt.read_json(path).cpu_seconds if path.exists() else 0
    start, stop_event = time.process_time(), Event()

    def write_receipt() -> None:
        with atomic_write(path) as temporary_path:
            _Receipt(cpu_seconds=previous_seconds + time.process_time() - start).write_json(
                temporary_path
            )

    def write_periodically() -> None:
        while not stop_event.wait(_RECORD_INTERVAL_SECONDS):
            write_receipt()

    write_receipt()
    (thread := Thread(target=write_periodically, daemon=True)).start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        write_receipt()
