"""Resolves the value of `--model`, a directory or a registry URI, to a `Model`."""

from pathlib import Path

from langcbm.errors import LangCBMError, require_extra
from langcbm.scoring.bundle import Bundle
from langcbm.scoring.model import Model
from langcbm.vlm.settings import VlmServerSettings


def load_model(uri_or_dir: str, server: VlmServerSettings | None = None) -> Model:
    """Open a model directory, `models:/NAME@alias` or `models:/NAME/3`. A URI needs MLflow.

    Raises:
        LangCBMError: if the model is missing or damaged, or failed its quality gate.
    """
    if uri_or_dir.startswith("models:"):
        with require_extra("registry", "Loading a model from the registry"):
            from langcbm.scoring.registry.download import open_model_uri
        return Model(open_model_uri(uri_or_dir), server)
    # Absolute, because the VLM is read later, perhaps from another working directory.
    model_directory = Path(uri_or_dir).resolve()
    if not model_directory.is_dir():
        raise LangCBMError(
            f"{uri_or_dir} is neither a model directory nor a URI such as models:/NAME@champion."
        )
    return Model(Bundle.open(model_directory), server)
