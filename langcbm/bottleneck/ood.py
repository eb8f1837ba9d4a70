"""OOD detection: flags out-of-distribution images by Mahalanobis distance to training classes.

`OodDetector` is fitted on training data and computes distances in two feature spaces.
`OodThresholds` is fitted on validation data and flags an image as OOD (far from every class) or
near-OOD (an outlier for its predicted class).
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from langcbm.prediction import Prediction
from langcbm.serialization import StrictModel
from langcbm.vlm.outputs import VlmOutput

FeatureSpace = Literal["appearance", "embedding"]
"""The image's colour and texture features, and the VLM's image embedding."""

_FeatureMatrix = NDArray[np.float32]

_MAX_PRINCIPAL_COMPONENTS = 128
_COVARIANCE_REGULARIZATION = 0.1
"""This fraction of the mean variance is added in every direction, so that noise along a
low-variance direction cannot dominate the distance."""
_OOD_QUANTILE, _OOD_FACTOR = 0.995, 2.0
"""The OOD threshold is `_OOD_FACTOR` times this quantile of the validation distances."""
_OUTLIER_FACTOR = 3.0
"""Validation distances above this multiple of the 90th percentile are left out of the quantile."""
_ROUNDING_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ClassConditionalGaussian:
    """One Gaussian per class, with a shared covariance that is low-rank plus isotropic.

    It stores only aggregate statistics, from which no training image can be reconstructed.
    """

    means: _FeatureMatrix  # (classes, features)
    directions: _FeatureMatrix  # (features, components): the principal components
    variances: _FeatureMatrix  # (components + 1,): along each component, then the residual variance

    @classmethod
    def fit(cls, features: _FeatureMatrix, class_indices: NDArray[np.intp]) -> Self:
        row_count, feature_count = features.shape
        means = np.stack(
            [features[class_indices == index].mean(0) for index in range(class_indices.max() + 1)]
        )
        residuals = (features - means[class_indices]) / row_count**0.5
        _, singular_values, directions = np.linalg.svd(residuals, full_matrices=False)
        # With few rows, the minor components cannot be distinguished from sampling noise.
        rank = min(_MAX_PRINCIPAL_COMPONENTS, row_count // 8, len(singular_values))
        variances = np.square(singular_values)
        residual_variance = variances[rank:].sum() / max(feature_count - rank, 1)
        ridge = _COVARIANCE_REGULARIZATION * variances.sum() / feature_count + 1e-6
        regularized = np.append(variances[:rank], residual_variance) + ridge
        return cls(means, directions[:rank].T.copy(), regularized)

    def compute_distances(self, features: _FeatureMatrix) -> NDArray[np.float64]:
        """Return the Mahalanobis distances, of shape (rows, classes)."""
        points, means = self._whiten(features), self._whitened_means
        squares = np.square(points).sum(1)[:, None] - 2 * points @ means.T + np.square(means).sum(1)
        return np.asarray(np.sqrt(squares.clip(0)))

    @cached_property
    def _whitened_means(self) -> NDArray[np.float64]:
        return self._whiten(self.means)

    def _whiten(self, features: _FeatureMatrix) -> NDArray[np.float64]:
        centered, scales = features.astype(float) - self.means.mean(0), self.variances**-0.5
        projections = centered @ self.directions
        return np.asarray(
            centered * scales[-1] + (projections * (scales[:-1] - scales[-1])) @ self.directions.T
        )


class OodDistances(NamedTuple):
    """The distances of a batch of images in one feature space, each of shape (images,)."""

    to_nearest_class: NDArray[np.float64]
    to_predicted_class: NDArray[np.float64]
    """Equal to `to_nearest_class` where the prediction has no label."""


@dataclass(frozen=True)
class OodDetector:
    """A `ClassConditionalGaussian` for each feature space."""

    gaussians: Mapping[FeatureSpace, ClassConditionalGaussian]
    classes: Sequence[str]

    @classmethod
    def fit(
        cls, outputs: Sequence[VlmOutput], labels: Sequence[str], classes: Sequence[str]
    ) -> Self:
        class_indices = np.array([classes.index(label) for label in labels])
        gaussians = {
            space: ClassConditionalGaussian.fit(features, class_indices)
            for space, features in _stack_features(outputs).items()
        }
        return cls(gaussians, classes)

    @classmethod
    def load(cls, path: Path, classes: Sequence[str]) -> Self:
        parameters: dict[FeatureSpace, dict[str, _FeatureMatrix]] = {}
        with np.load(path) as arrays:
            for key, array in arrays.items():
                space, _, name = key.partition(".")
                parameters.setdefault(cast("FeatureSpace", space), {})[name] = array
        gaussians = {space: ClassConditionalGaussian(**parameters[space]) for space in parameters}
        return cls(gaussians, classes)

    def save(self, path: Path) -> None:
        arrays = {
            f"{space}.{name}": array
            for space, gaussian in self.gaussians.items()
            for name, array in asdict(gaussian).items()
        }
        np.savez(path, allow_pickle=False, **arrays)

    def compute_distances(
        self, outputs: Sequence[VlmOutput], predictions: Sequence[Prediction]
    ) -> dict[FeatureSpace, OodDistances]:
        """Return the distances in each feature space that is both fitted and in `outputs`."""
        is_candidate_class = np.array(
            [[p.label in (name, None) for name in self.classes] for p in predictions]
        )
        distances = {}
        for space, features in _stack_features(outputs).items():
            if space in self.gaussians:
                by_class = self.gaussians[space].compute_distances(features)
                to_predicted = np.where(is_candidate_class, by_class, np.inf).min(1)
                distances[space] = OodDistances(by_class.min(1), to_predicted)
        return distances


class OodThresholds(StrictModel):
    """The distance thresholds for OOD and near-OOD images. The defaults flag no image."""

    foreign: dict[FeatureSpace, float] = Field(default_factory=dict)
    """The OOD threshold on `to_nearest_class`, applied in each feature space separately."""
    scales: dict[FeatureSpace, float] = Field(default_factory=dict)
    unusual: float | None = None
    """The near-OOD threshold on the outlier score: the sum of `to_predicted_class / scale`."""

    @classmethod
    def fit(cls, distances: Mapping[FeatureSpace, OodDistances], near_ood_fraction: float) -> Self:
        """Fit on validation `distances`, of which `near_ood_fraction` will count as near-OOD."""
        ood_thresholds = {
            space: _fit_ood_threshold(distances[space].to_nearest_class) for space in distances
        }
        if not distances or not near_ood_fraction:
            return cls(foreign=ood_thresholds)
        scales = {space: _fit_scale(distances[space].to_predicted_class) for space in distances}
        scores = _compute_outlier_scores(distances, scales)
        quantile = np.quantile(scores, 1 - near_ood_fraction, method="higher")
        return cls(
            foreign=ood_thresholds, scales=scales, unusual=quantile * (1 + _ROUNDING_TOLERANCE)
        )

    def is_ood(
        self, distances: Mapping[FeatureSpace, OodDistances], image_count: int
    ) -> NDArray[np.bool_]:
        """Return shape (image_count,). An image with a NaN distance is OOD."""
        is_within = np.ones(image_count, bool)
        for space in self.foreign.keys() & distances.keys():
            is_within &= distances[space].to_nearest_class <= self.foreign[space]
        return ~is_within

    def is_near_ood(
        self, distances: Mapping[FeatureSpace, OodDistances], image_count: int
    ) -> NDArray[np.bool_]:
        if self.unusual is None or not distances:
            return np.zeros(image_count, bool)
        return _compute_outlier_scores(distances, self.scales) > self.unusual


def _stack_features(outputs: Sequence[VlmOutput]) -> dict[FeatureSpace, _FeatureMatrix]:
    features: dict[FeatureSpace, _FeatureMatrix] = {}
    if outputs[0].appearance is not None:
        features["appearance"] = np.array([output.appearance for output in outputs])
    if outputs[0].embedding is not None:
        features["embedding"] = np.array([output.embedding for output in outputs])
    return features


def _fit_ood_threshold(distances: NDArray[np.float64]) -> float:
    # One blank image in a small validation split would otherwise raise the threshold so far that
    # every other blank image passes.
    inliers = distances[distances <= _OUTLIER_FACTOR * np.quantile(distances, 0.9, method="lower")]
    return float(np.quantile(inliers, _OOD_QUANTILE)) * _OOD_FACTOR + _ROUNDING_TOLERANCE


def _fit_scale(distances: NDArray[np.float64]) -> float:
    """Return the range from the median to the 90th percentile, kept above zero."""
    return float(np.ptp(np.quantile(distances, [0.5, 0.9]))) + _ROUNDING_TOLERANCE


def _compute_outlier_scores(
    distances: Mapping[FeatureSpace, OodDistances], scales: Mapping[FeatureSpace, float]
) -> NDArray[np.float64]:
    return np.asarray(
        sum(distances[space].to_predicted_class / scales[space] for space in distances)
    )
