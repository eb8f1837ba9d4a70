import pytest
import torch

from langcbm.training.sft.probe import RidgeProbe


def sample_noisy_batch(image_count, feature=1):
    labels = (torch.rand(image_count, 1) < 0.3).float()
    tokens = torch.randn(image_count, 4, 12) * torch.tensor([3.0, *[0.1] * 11]) + 5
    tokens[..., feature] += 2 * labels
    return tokens, labels


def fit_probe(batches):
    probe = RidgeProbe(12, torch.tensor([0.3]))
    for tokens, labels in batches:
        probe.partial_fit(tokens, labels)
    return probe


def compute_correlation(predictions, labels):
    return torch.corrcoef(torch.stack([predictions.flatten(), labels.flatten()]))[0, 1]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def test_low_rank_projection_finds_low_variance_concept_and_ends_with_constant():
    probe = fit_probe(sample_noisy_batch(16) for _ in range(30))
    tokens, labels = sample_noisy_batch(400)
    concept, constant = (tokens.mean(1) @ probe.compute_low_rank_projection(rank=8).T).T
    assert compute_correlation(concept, labels).abs() > 0.95
    assert constant.tolist() == pytest.approx([1] * 400, abs=0.1)


def test_partial_fit_tracks_drifting_tokens():
    probe = fit_probe(sample_noisy_batch(16, feature) for feature in [1] * 200 + [2] * 80)
    tokens, labels = sample_noisy_batch(400, feature=2)
    assert compute_correlation(probe(tokens), labels) > 0.95
    assert probe.compute_low_rank_projection(rank=2)[0].abs().argmax() == 2


def test_partial_fit_with_growing_window_weights_all_images_equally():
    probe = fit_probe(sample_noisy_batch(16, feature=3) for _ in range(20))
    for count, feature in enumerate([1] * 100 + [2] * 100, 1):
        probe.partial_fit(*sample_noisy_batch(16, feature), extra_window_size=16 * count)
    row = probe.compute_low_rank_projection(rank=2)[0]
    assert row[1] / row[2] == pytest.approx(1, abs=0.2)


def test_partial_fit_does_not_shrink_predictions_to_prior_for_missing_labels():
    batches = [sample_noisy_batch(16) for _ in range(300)]
    fully_labelled = fit_probe(batches)
    for _, labels in batches:
        labels[4:] = torch.nan
    tokens, _ = sample_noisy_batch(400)
    # Imputing the prior would leave a quarter of the standard deviation.
    assert fit_probe(batches)(tokens).std() > 0.35 * fully_labelled(tokens).std()


@pytest.mark.parametrize("image_count", [1, 5])
def test_low_rank_projection_is_finite_without_labels(image_count):
    rows = fit_probe(
        [(torch.ones(image_count, 4, 12), torch.full((image_count, 1), torch.nan))]
    ).compute_low_rank_projection(rank=2)
    assert rows.shape == (2, 12)
    assert rows.isfinite().all()
