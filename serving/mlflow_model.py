"""The entry file of every registered version: base64 images in, result columns out."""

import base64
import threading
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext

from langcbm.loading import load_model
from langcbm.prediction import Prediction
from langcbm.scoring.results import build_result_row, list_result_columns

NOT_BASE64_PREDICTION = Prediction("failed", "not the base64 of an image file")


class ConceptBottleneck(PythonModel):
    """Accepts no file paths, since it cannot know whether the caller may read those files."""

    def load_context(self, context: PythonModelContext) -> None:
        self._model = load_model(context.artifacts["model"])
        # MLflow's server answers requests in threads, which must not share a tokenizer at once.
        self._lock = threading.Lock()

    def predict(
        self,
        context: PythonModelContext,
        model_input: pd.DataFrame,
        params: dict[str, Any] | None = None,
    ) -> pd.DataFrame:
        """One row for each row of the column `image`. `path` is its position, from 0."""
        model, files = self._model, [_decode_base64(text) for text in model_input["image"]]
        with self._lock:
            predictions = iter(model.predict([file for file in files if file]))
        identity = model.version, model.content_hash
        rows = [
            build_result_row(
                str(index),
                next(predictions) if file else NOT_BASE64_PREDICTION,
                model.schema,
                *identity,
            )
            for index, file in enumerate(files)
        ]
        # As objects, a missing number stays None. As NaN it would make the reply invalid JSON.
        return pd.DataFrame(
            rows, model_input.index, list_result_columns(model.schema), dtype=object
        )


def _decode_base64(text: object) -> bytes | None:
    if not isinstance(text, str):
        return None
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        return None


set_model(ConceptBottleneck())
