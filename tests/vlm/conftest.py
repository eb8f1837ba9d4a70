import numpy as np
import pytest
import torch

from langcbm.vlm import backbone as backbone_module
from tests.tiny import IMAGE_SETTINGS, IMAGE_SIZE, PROMPT


@pytest.fixture
def backbone(tiny_base, monkeypatch):
    """An untrained model in float32, so that tolerances can be tight."""
    monkeypatch.setattr(backbone_module, "get_dtype", lambda: torch.float32)
    return backbone_module.Backbone.load(tiny_base, PROMPT, IMAGE_SETTINGS)


@pytest.fixture
def pixels():
    rng = np.random.default_rng(0)
    return (
        rng.integers(0, 128, (5, IMAGE_SIZE, IMAGE_SIZE, 3)) + rng.integers(0, 128, (5, 1, 1, 3))
    ).astype(np.uint8)
