"""Saving a model directory as an MLflow models-from-code pyfunc."""

import shutil
import warnings
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow.pyfunc
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema, TensorSpec
from packaging.requirements import Requirement
from packaging.version import Version

from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.scoring.bundle import MANIFEST_FILENAME, Bundle, Release
from langcbm.scoring.results import is_numeric_column, list_result_columns

_PACKAGE_DIRECTORY = Path(__file__).parents[2]


def save_pyfunc(bundle: Bundle, release: Release, destination: Path) -> None:
    """Write the pyfunc, with a copy of `bundle` at `artifacts/model` that records `release`."""
    with TemporaryDirectory() as temporary_directory, warnings.catch_warnings():
        # Given an example, MLflow would load the VLM to validate it.
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        # DVC may check out read-only links to its cache, so neither links nor modes are kept.
        model_directory = Path(temporary_directory, "model")
        shutil.copytree(bundle.directory, model_directory, copy_function=shutil.copyfile)
        bundle.manifest.model_copy(update={"release": release}).write_json(
            model_directory / MANIFEST_FILENAME
        )
        mlflow.pyfunc.save_model(
            str(destination),
            python_model=str(PACKAGE_DATA_DIRECTORY / "serving" / "mlflow_model.py"),
            artifacts={"model": str(model_directory)},
            # LangCBM is not on PyPI, where anyone could take its name, so it is stored as code.
            code_paths=[str(_PACKAGE_DIRECTORY)],
            pip_requirements=_list_pinned_requirements(),
            signature=_build_signature(bundle),
        )


def _build_signature(bundle: Bundle) -> ModelSignature:
    output_specs: list[ColSpec | TensorSpec] = [
        ColSpec("double", name, required=False)
        if is_numeric_column(name)
        else ColSpec("string", name)
        for name in list_result_columns(bundle.schema)
    ]
    return ModelSignature(Schema([ColSpec("string", "image")]), Schema(output_specs))


def _list_pinned_requirements() -> list[str]:
    """Pin the requirements of local scoring, without suffixes such as `+cpu` that PyPI lacks."""
    requirements = map(Requirement, metadata.requires("langcbm") or ())
    names = {r.name for r in requirements if not r.marker or r.marker.evaluate({"extra": "vlm"})}
    return [
        f"{name}=={Version(metadata.version(name)).public}"
        for name in sorted(names | {"mlflow", "pandas"})
    ]
