"""Content hashes, which identify data, checkpoints and model versions."""

import hashlib
from pathlib import Path


def hash_text(*parts: str) -> str:
    """Return the SHA-256 of `parts`, which may hold surrogates from non-UTF-8 file names."""
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the content of `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(directory: Path) -> dict[str, str]:
    """Return the hash of each non-hidden file under `directory`, by relative path."""
    names = sorted(path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {
        name.as_posix(): hash_file(directory / name)
        for name in names
        if not any(part.startswith(".") for part in name.parts)
    }


def hash_directory(directory: Path) -> str:
    """Return one hash of the relative paths and contents that `hash_files` lists."""
    return hash_text(*(f"{name} {digest}" for name, digest in hash_files(directory).items()))
