import numpy as np
import pytest
from scipy.spatial.distance import cdist

from langcbm.bottleneck.ood import (
    ClassConditionalGaussian,
    OodDetector,
    OodDistances,
    OodThresholds,
)
from langcbm.prediction import Prediction
from langcbm.vlm.outputs import VlmOutput


def sample_two_classes(row_count, feature_count, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.resize([0, 1], row_count)
    points = rng.normal(size=(row_count, feature_count)) * np.geomspace(3, 0.3, feature_count)
    return (points + 20 * labels[:, None]).astype(np.float32), labels


def test_compute_distances_matches_mahalanobis_distance():
    points, labels = sample_two_classes(400, 6)
    means = np.stack([points[labels == n].mean(0) for n in (0, 1)])
    covariance = np.cov((points - means[labels]).T, bias=True)
    covariance += 0.1 * np.trace(covariance) / 6 * np.eye(6)
    expected = cdist(points, means, "mahalanobis", VI=np.linalg.inv(covariance))
    assert ClassConditionalGaussian.fit(points, labels).compute_distances(points) == pytest.approx(
        expected, rel=1e-3
    )


@pytest.mark.parametrize(("row_count", "feature_count"), [(4, 50), (40, 600), (2000, 3)])
def test_point_between_classes_is_distant_at_any_training_size(row_count, feature_count):
    gaussian = ClassConditionalGaussian.fit(*sample_two_classes(row_count, feature_count))
    inliers, between = (
        sample_two_classes(100, feature_count, seed=1)[0],
        np.full((1, feature_count), 10, np.float32),
    )
    assert (
        gaussian.compute_distances(between).min()
        > 2 * gaussian.compute_distances(inliers).min(1).max()
    )


def test_other_class_is_near_ood_and_no_class_is_ood():
    def compute_distances(points, labels):
        predictions = [Prediction("scored", label="AB"[n]) for n in labels]
        return detector.compute_distances(
            [VlmOutput("", appearance=row) for row in points], predictions
        )

    points, labels = sample_two_classes(400, 6)
    outputs = [VlmOutput("", appearance=row) for row in points]
    detector = OodDetector.fit(outputs, ["AB"[n] for n in labels], ["A", "B"])
    thresholds = OodThresholds.fit(
        compute_distances(*sample_two_classes(1000, 6, seed=1)), near_ood_fraction=0.1
    )

    in_distribution = compute_distances(*sample_two_classes(1000, 6, seed=2))
    assert thresholds.is_near_ood(in_distribution, 1000).mean() == pytest.approx(0.1, abs=0.03)
    assert not thresholds.is_ood(in_distribution, 1000).any()
    outliers = compute_distances(np.array([[20.0] * 6, [-20] * 6, [np.nan] * 6]), [0, 0, 0])
    assert thresholds.is_near_ood(outliers, 3)[0]
    assert thresholds.is_ood(outliers, 3).tolist() == [False, True, True]


def test_validation_outlier_does_not_raise_ood_threshold():
    distances = np.array([*np.linspace(3, 6, 59), 60])
    thresholds = OodThresholds.fit({"appearance": OodDistances(distances, distances)}, 0)
    assert thresholds.foreign["appearance"] < 13
