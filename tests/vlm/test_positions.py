import pytest
import torch
from transformers import Idefics3VisionConfig
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionEmbeddings

from langcbm.vlm.architectures.smolvlm import center_position_embeddings

GRID_SIZE = 32
HIGH_NORM_ROWS = [223, 831, 255, 799]


def look_up_positions(patches):
    """Return, for each patch, the original index of the table row that the stock model adds."""
    config = Idefics3VisionConfig(hidden_size=2, image_size=GRID_SIZE, patch_size=1)
    embeddings = Idefics3VisionEmbeddings(config).requires_grad_(False)
    table = embeddings.position_embedding.weight
    table[:, 0], table[:, 1] = torch.arange(GRID_SIZE**2), 0
    table[HIGH_NORM_ROWS, 1] = torch.tensor([9e3, 8e3, 7e3, 6e3])
    center_position_embeddings(table, patches)
    embeddings.patch_embedding.bias.zero_()
    output = embeddings(torch.zeros(1, 3, patches, patches), torch.ones(1, patches, patches).bool())
    return output[0, :, 0].long().view(patches, patches)


@pytest.mark.parametrize("patches", range(4, GRID_SIZE, 4))
def test_small_image_maps_to_central_window_with_high_norm_positions_in_corners(patches):
    indices = torch.arange(patches) + (GRID_SIZE - patches) // 2
    expected = indices[:, None] * GRID_SIZE + indices
    expected[0, 0], expected[0, -1], expected[-1, 0], expected[-1, -1] = HIGH_NORM_ROWS
    assert torch.equal(look_up_positions(patches), expected)


def test_image_of_pretraining_size_keeps_its_positions():
    assert look_up_positions(GRID_SIZE).flatten().tolist() == list(range(GRID_SIZE**2))
