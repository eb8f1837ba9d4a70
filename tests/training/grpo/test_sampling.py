"""The shared computation of a rollout matches transformers' result for each sample alone."""

import numpy as np
import pytest
import torch
from transformers import TopPLogitsWarper

from langcbm import LangCBMError
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.training.grpo.rollout import (
    compute_completion_log_probs,
    filter_top_p,
    sample_completions,
)
from langcbm.training.settings import GrpoSettings
from langcbm.vlm.backbone import Backbone
from langcbm.vlm.hardware import use_cpu_eager_attention
from tests.tiny import IMAGE_SETTINGS, IMAGE_SIZE, PROMPT


@pytest.fixture
def backbone(tiny_base):
    backbone = Backbone.load(tiny_base, PROMPT, IMAGE_SETTINGS)
    backbone.model.float()
    return backbone


@pytest.fixture
def pixel_values(backbone):
    pixels = np.random.default_rng(0).integers(
        256, size=(3, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8
    )
    return backbone.to_pixel_values(pixels)


def compute_reference_logits(backbone, pixel_values, completion):
    """Use two calls, since a completion may contain the image placeholder's id."""
    ids = torch.tensor([backbone.prompt_ids])
    prompt = backbone.model(input_ids=ids, pixel_values=pixel_values[None], use_cache=True)
    continuation = backbone.model(input_ids=torch.tensor([completion]), cache=prompt.cache)
    return torch.cat([prompt.logits[0, -1:], continuation.logits[0, :-1]])


@pytest.mark.parametrize("top_p", [0.01, 0.5, 0.85, 1])
@pytest.mark.parametrize("scale", [0.01, 1, 5])
def test_filter_top_p_matches_full_sort(top_p, scale):
    logits = scale * torch.randn(4, 300, generator=torch.Generator().manual_seed(0))
    weights, ids = filter_top_p(logits, 0.7, top_p)
    actual = torch.zeros_like(logits).scatter(1, ids, weights / weights.sum(1, keepdim=True))
    torch.testing.assert_close(actual, TopPLogitsWarper(top_p)(None, logits / 0.7).softmax(1))


def test_filter_top_p_reports_non_finite_logits():
    with pytest.raises(LangCBMError, match="no longer finite"):
        filter_top_p(torch.tensor([[0, 1], [0, torch.nan]]), 0.7, 0.85)


def test_samples_diverge_end_and_match_their_image(backbone, pixel_values):
    use_cpu_eager_attention(backbone.model)
    settings = GrpoSettings.from_params("grpo", PACKAGE_DATA_DIRECTORY / "params.yaml")
    settings = settings.model_copy(update={"temperature": 0.3, "top_p": 0.6})
    torch.manual_seed(0)
    common_token_id = sample_completions(backbone, pixel_values, settings, 8)[0][3]
    # A common token as EOS, so that an untrained model finishes some completions.
    object.__setattr__(backbone, "eos_token_id", common_token_id)
    torch.manual_seed(0)
    completions = sample_completions(backbone, pixel_values, settings, 8)

    assert len(completions) == 12
    assert len(set(map(tuple, completions))) > 3
    assert min(map(len, completions)) < max(map(len, completions)) == 8
    for index, completion in enumerate(completions):
        assert backbone.eos_token_id not in completion[:-1]
        assert completion[-1] == backbone.eos_token_id or len(completion) == 8
        logits = compute_reference_logits(backbone, pixel_values[index // 4], completion)
        allowed = TopPLogitsWarper(0.6)(None, logits / 0.3).isfinite()
        assert allowed[range(len(completion)), completion].all()


@pytest.mark.parametrize("use_eager_attention", [False, True])
def test_trie_log_probs_and_gradient_match_separate_passes(
    backbone, pixel_values, use_eager_attention
):
    if use_eager_attention:
        use_cpu_eager_attention(backbone.model)
    completions = [
        (1, (9, 8, 7, 2)),
        (0, (9, 8, 2)),
        (1, (9, 8, 10, 7, 2)),
        (2, (2,)),
        (1, (11, 8)),
    ]
    completions.append(completions[0])
    actual = compute_completion_log_probs(backbone.model, backbone, pixel_values, completions, 0.7)

    shared, expected = [], []
    for row_log_probs, (row, completion) in zip(actual, completions, strict=True):
        log_probs = (
            compute_reference_logits(backbone, pixel_values[row], completion) / 0.7
        ).log_softmax(1)
        expected.append(log_probs[range(len(completion)), list(completion)])
        shared.append(row_log_probs[: len(completion)])
    torch.testing.assert_close(shared, expected, atol=1e-4, rtol=0)
    weight = next(backbone.vision_encoder.parameters())
    gradients = [torch.autograd.grad(torch.cat(side).sum(), weight) for side in (shared, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
