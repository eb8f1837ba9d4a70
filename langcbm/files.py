"""File primitives: the atomic write and the package's data directory.

An atomic write is write, fsync, rename. After a kill or a power failure, the target has either its
old content or its complete new content.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

_WHEEL_DATA_DIRECTORY = Path(__file__).parent / "shipped"
PACKAGE_DATA_DIRECTORY = (
    _WHEEL_DATA_DIRECTORY if _WHEEL_DATA_DIRECTORY.is_dir() else Path(__file__).parent.parent
)
"""Holds dvc.yaml, params.yaml, pipelines/ and serving/mlflow_model.py, in a wheel or a checkout."""


@contextmanager
def atomic_write(path: Path, *, sync_parent: bool = True) -> Iterator[Path]:
    """Yield a hidden temporary path, which replaces the file `path` if the block succeeds.

    Args:
        path: The target. Its parent directories are created.
        sync_parent: Whether to make the rename durable too. A caller that writes many files to one
            directory can pass False and call `sync_directory` once.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid4().hex}.partial")
    try:
        yield temporary_path
        commit_path(temporary_path, path, sync_parent=sync_parent)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def atomic_write_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary path, which becomes `directory` if the block succeeds.

    The block must create the directory at that path. `directory` must be absent or empty.
    """
    directory = directory.resolve()
    directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", suffix=".partial", dir=directory.parent) as parent:
        # A child gets its mode from the umask, whereas `parent` is always 0700.
        temporary_directory = Path(parent, directory.name)
        yield temporary_directory
        commit_path(temporary_directory, directory)


def commit_path(temporary_path: Path, path: Path, *, sync_parent: bool = True) -> None:
    """Finish an atomic write: fsync the file or directory `temporary_path` and rename it to `path`.

    For callers that need a fixed temporary name, so that a rerun finds what a killed run left.
    Both paths must be on one file system.
    """
    for entry in (*temporary_path.rglob("*"), temporary_path):
        if entry.is_dir():
            sync_directory(entry)
        else:
            _sync_content(entry)
    temporary_path.replace(path)
    if sync_parent:
        sync_directory(path.parent)


def sync_file(path: Path) -> None:
    """Make the content and the directory entry of `path` durable."""
    _sync_content(path)
    sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Make the entries of `directory` durable, where the file system supports that."""
    with suppress(OSError):  # Windows and its network shares cannot fsync a directory
        _fsync(directory, os.O_RDONLY)


def _sync_content(path: Path) -> None:
    # Only Windows needs write access for fsync, which a read-only file would deny.
    _fsync(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)


def _fsync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
