"""Calibration: temperature scaling of the VLM's logits, and Platt scaling of label confidence.

`langcbm.training.readout_selection` fits the parameters on validation data.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from langcbm.concepts.schema import Group, sigmoid
from langcbm.serialization import StrictModel


class Calibration(StrictModel):
    """One temperature per group, and the Platt `slope` and `intercept` for the label.

    The defaults are the identity. Calibration never changes the most probable value or label.
    """

    temperatures: dict[str, float] = Field(default_factory=dict)
    slope: float = 1.0
    intercept: float = 0.0

    def compute_value_probabilities(
        self, name: str, group: Group, logits: Mapping[str, float]
    ) -> dict[str, float]:
        """Return each value's probability, with `logits` divided by the temperature of `name`."""
        scaled = np.fromiter(logits.values(), float) / self.temperatures.get(name, 1.0)
        return dict(zip(logits, group.compute_probabilities(scaled).tolist(), strict=True))

    def calibrate_confidence(self, label_probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
        """Map the classifier's probability of each label to the probability that it is correct."""
        return sigmoid(self.slope * to_logit(label_probabilities) + self.intercept)


def to_logit(probability: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return log(p / (1 - p)), with `probability` clipped so that the result is finite."""
    probability = probability.clip(1e-6, 1 - 1e-6)
    return np.asarray(np.log(probability / (1 - probability)))
