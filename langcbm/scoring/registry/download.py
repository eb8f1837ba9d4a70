"""Opening a registered version as a model directory, and pulling a self-contained copy of it."""

import weakref
from contextlib import ExitStack
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow.artifacts import download_artifacts
from mlflow.entities.model_registry import ModelVersion

from langcbm.bottleneck.extractor import copy_judge
from langcbm.errors import LangCBMError, format_list, require_extra
from langcbm.files import atomic_write_directory
from langcbm.hashing import hash_files
from langcbm.scoring.bundle import (
    BASE_MODEL_DIRECTORY_NAME,
    MANIFEST_FILENAME,
    Bundle,
    Manifest,
    copy_base_model,
)
from langcbm.scoring.model import Model
from langcbm.scoring.registry.store import (
    MlflowStore,
    copy_without_modes,
    has_artifacts,
    open_store,
)
from langcbm.scoring.registry.versions import get_download_uri, resolve_model_uri

_MODEL_ARTIFACT_PATH = "artifacts/model"
"""The path of the model directory inside a pyfunc."""


def pull_model(uri: str, directory: Path, server_weights: Path | None = None) -> Manifest:
    """Write a model directory that scores offline, and optionally the weights for a VLM server.

    Each of `directory` and `server_weights` is written atomically, and appears only after both are
    complete. A judge at a URL is the only dependency that cannot be copied.

    Raises:
        LangCBMError: if there is no such version, or a target directory is not empty.
    """
    targets = [directory, server_weights] if server_weights else [directory]
    for inner, outer in permutations(targets, 2):
        if inner.resolve().is_relative_to(outer.resolve()):
            raise LangCBMError(
                f"{inner} and {outer} must be separate directories, neither inside the other."
            )
    try:
        for target in targets:
            if target.exists() and (not target.is_dir() or any(target.iterdir())):
                raise LangCBMError(f"{target} is not an empty directory. Pull into a new one.")
        bundle = open_model_uri(uri)
        with ExitStack() as pending_writes:
            if server_weights:
                _write_server_weights(
                    bundle, pending_writes.enter_context(atomic_write_directory(server_weights))
                )
            return _copy_with_dependencies(
                bundle, pending_writes.enter_context(atomic_write_directory(directory))
            )
    except OSError as error:
        raise LangCBMError(f"Cannot write {format_list(targets)}: {error}") from error


def open_model_uri(uri: str) -> Bundle:
    """Resolve `uri` once, and open that version."""
    with open_store() as store:
        return open_model_version(store, resolve_model_uri(store, uri))


def open_model_version(store: MlflowStore, version: ModelVersion) -> Bundle:
    """Open local files directly. Downloaded files are deleted when the bundle is finalized."""
    uri = get_model_directory_uri(store, version)
    if uri.startswith(("file:", "/")):
        return _open_bundle(version, download_artifact(store, uri, None))
    temporary_directory = TemporaryDirectory(prefix="langcbm-")
    bundle = _open_bundle(version, download_artifact(store, uri, temporary_directory.name))
    weakref.finalize(bundle, temporary_directory.cleanup)
    return bundle


def get_model_directory_uri(store: MlflowStore, version: ModelVersion) -> str:
    """Return the artifact URI of the version's model directory, after checking that it exists."""
    root, version_name = (
        get_download_uri(store, version),
        f"Version {version.version} of {version.name}",
    )
    if not has_artifacts(store, root):
        raise LangCBMError(f"{version_name} has lost its files, which were in {root}.")
    if not has_artifacts(store, f"{root}/{_MODEL_ARTIFACT_PATH}"):
        raise LangCBMError(f"{version_name} is not a complete LangCBM model, so it cannot score.")
    return f"{root}/{_MODEL_ARTIFACT_PATH}"


def download_artifact(store: MlflowStore, uri: str, directory: str | None) -> Path:
    """Download `uri` into `directory`. With None, a local artifact is not copied."""
    return Path(download_artifacts(uri, dst_path=directory, tracking_uri=store.tracking_uri))


def _open_bundle(version: ModelVersion, directory: Path) -> Bundle:
    """Take the name and number from `version`: a copied version shares the original's files."""
    bundle = Bundle.open(directory)
    if bundle.manifest.release is None:
        raise LangCBMError(f"{version.name}/{version.version} was not registered by `dvc repro`.")
    identity = {"name": version.name, "version": int(version.version)}
    release = bundle.manifest.release.model_copy(update=identity)
    return replace(bundle, manifest=bundle.manifest.model_copy(update={"release": release}))


def _write_server_weights(bundle: Bundle, directory: Path) -> None:
    with require_extra("vlm", "Writing a server's weights"):
        from langcbm.vlm.server_weights import write_server_weights
    write_server_weights(Model(bundle).vlm.load_backbone(), bundle.manifest.image.size, directory)


def _copy_with_dependencies(bundle: Bundle, directory: Path) -> Manifest:
    """Also copy the base model and the judge, which a registered version may only refer to."""
    copy_without_modes(bundle.directory, directory)  # a server may read it as another user
    registered_paths = set(directory.iterdir())
    if not (directory / BASE_MODEL_DIRECTORY_NAME).is_dir():
        copy_base_model(bundle.resolve_base_directory(), directory)
    copy_judge(directory)
    files = bundle.manifest.files | {
        f"{added.name}/{name}": digest
        for added in sorted(set(directory.iterdir()) - registered_paths)
        for name, digest in hash_files(added).items()
    }
    manifest = bundle.manifest.model_copy(update={"files": files})
    manifest.write_json(directory / MANIFEST_FILENAME)
    return manifest
