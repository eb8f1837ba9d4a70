"""Image classifiers that a clinician can read and correct.

image --VLM--> description --extractor--> concepts --classifier--> label
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from langcbm.errors import LangCBMError
from langcbm.prediction import Prediction

if TYPE_CHECKING:
    from langcbm.scoring.model import Model

__all__ = ["LangCBMError", "Prediction", "load"]

# Each library reads its switch once, on import, so they are set before any of them can load.
os.environ.update(
    ORT_DISABLE_TELEMETRY="1",
    DVC_NO_ANALYTICS="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    GX_ANALYTICS_ENABLED="false",
)


def load(model: str | os.PathLike[str], *, vlm_url: str | None = None) -> Model:
    """Open a model directory, or a registry URI such as `models:/wbcatt@champion`.

    With `vlm_url`, images are described by that OpenAI-compatible server, and need no torch.

    Raises:
        LangCBMError: if the model is missing or damaged, or failed its quality gate.
    """
    from langcbm.loading import load_model
    from langcbm.vlm.settings import VlmServerSettings

    return load_model(os.fspath(model), VlmServerSettings(url=vlm_url) if vlm_url else None)
