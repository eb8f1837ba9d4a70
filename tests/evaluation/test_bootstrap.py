import numpy as np
import pytest
from scipy.stats import binomtest

from langcbm.data.examples import Example
from langcbm.evaluation.bootstrap import estimate_group_proportions


def estimate_interval(hits, patients):
    examples = [Example("row", "a.png", "", "a", "test", {}, patient) for patient in patients]
    [estimate] = estimate_group_proportions(
        examples, np.ones((len(hits), 1), bool), np.array(hits, bool)
    )
    return estimate.low, estimate.high


@pytest.mark.parametrize(("correct_count", "image_count"), [(3, 3), (0, 4), (9, 10), (40, 80)])
def test_group_interval_contains_wilson_interval(correct_count, image_count):
    low, high = estimate_interval(
        [n < correct_count for n in range(image_count)], [None] * image_count
    )
    wilson = binomtest(correct_count, image_count).proportion_ci(method="wilson")
    assert wilson.low - 0.03 < low < wilson.low + 1e-9
    assert wilson.high - 1e-9 < high < wilson.high + 0.03


def test_group_interval_counts_patients_not_images():
    assert estimate_interval([True] * 100, "ab" * 50) == estimate_interval([True] * 2, "ab")
