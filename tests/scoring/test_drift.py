import random

from langcbm.prediction import Prediction
from langcbm.scoring.metrics import PredictionFrequencies, find_drift


def sample_frequencies(row_count, fraction, seed):
    rng = random.Random(seed)
    drawn = ["A" if rng.random() < fraction else "B" for _ in range(row_count)]
    return PredictionFrequencies.from_predictions(
        Prediction("scored", label=x, concepts={"g": (x,)}) for x in drawn
    )


def test_find_drift_ignores_sampling_error():
    expected = sample_frequencies(500, 0.3, "validation")
    jobs = (
        sample_frequencies(row_count, 0.3, seed)
        for row_count in (0, 3, 30, 3000)
        for seed in range(10)
    )
    assert not any(find_drift(observed, expected) for observed in jobs)


def test_find_drift_names_shifted_labels_and_concepts():
    drifts = {
        d.name: d
        for d in find_drift(sample_frequencies(300, 0.6, 0), sample_frequencies(500, 0.3, 1))
    }
    assert drifts.keys() == {"A", "B", "g=A", "g=B"}
    assert drifts["A"].expected < 0.4 < 0.5 < drifts["A"].found
