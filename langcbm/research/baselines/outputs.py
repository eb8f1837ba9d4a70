"""A baseline's predictions for a set of images."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from langcbm.prediction import Prediction

if TYPE_CHECKING:
    from langcbm.bottleneck.interventions import IntervenableModel


@dataclass(frozen=True)
class BaselinePredictions:
    """One row for each image, in input order.

    Attributes:
        predictions: The input of `compute_metrics`. A model without concepts predicts none.
        correctable: Predicts labels under interventions; None if the model supports none.
        bottleneck: (images, n), the input of the label head; None for a model without concepts.
    """

    predictions: list[Prediction]
    correctable: IntervenableModel | None = None
    bottleneck: NDArray[np.floating] | None = None


def suggest_label(label: str, confidence: float) -> Prediction:
    """Build a baseline's prediction. It has no validated threshold, so it is never `scored`."""
    return Prediction(
        "review",
        reason="a baseline has no confidence threshold",
        reason_code="no_safe_threshold",
        label=label,
        confidence=confidence,
    )
