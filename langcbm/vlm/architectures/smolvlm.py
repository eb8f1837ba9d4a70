"""SmolVLM (Idefics3), at any image size and with a truncated vision encoder."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from langcbm.images.preprocessing import ImageSettings
from langcbm.vlm.architectures.base import SubmoduleNames, VlmArchitecture

_CORNER_INDICES = ([0, 0, -1, -1], [0, -1, 0, -1])


class SmolVlmArchitecture(VlmArchitecture):
    display_name = "SmolVLM (idefics3)"
    model_type = "idefics3"
    submodule_names = SubmoduleNames("vision_model", "connector", "text_model")

    def configure(self, config: Any, processor: Any, image_settings: ImageSettings) -> None:
        size, vision_config = image_settings.size, config.vision_config
        token_side = vision_config.patch_size * config.scale_factor  # in pixels
        if size % token_side:
            raise ValueError(f"image.size must be a multiple of {token_side}, not {size}")
        processor.image_processor.do_image_splitting = False
        processor.image_processor.size = {"longest_edge": size}
        processor.image_processor.max_image_size = {"longest_edge": size}
        processor.image_seq_len = (size // token_side) ** 2
        if max_layer_count := image_settings.tower_layers:
            vision_config.num_hidden_layers = min(vision_config.num_hidden_layers, max_layer_count)

    def adapt_weights(self, model: Any, image_settings: ImageSettings) -> None:
        if image_settings.centred_positions:
            center_position_embeddings(
                self.get_vision_encoder(model).embeddings.position_embedding.weight,
                image_settings.size // model.config.vision_config.patch_size,
            )

    def reshape_pixel_values(self, pixel_values: Tensor) -> Tensor:
        """Add the axis of image tiles. Splitting is disabled, so each image is one tile."""
        return pixel_values[:, None]

    def get_patches_per_token(self, config: Any) -> int:
        """The connector's pixel shuffle concatenates a square of `scale_factor` patches a side."""
        return int(config.scale_factor**2)

    @torch.no_grad()
    def prepare_server_export(
        self, model: Any, image_size: int, encode_blank_image: Callable[[], object]
    ) -> None:
        """Make `image_size` the native size, since vLLM accepts no other.

        The new position table holds the row that each patch looked up in training, so the outputs
        are unchanged.
        """
        embeddings, lookups = self.get_vision_encoder(model).embeddings, []
        table = embeddings.position_embedding
        with table.register_forward_hook(lambda _, ids, rows: lookups.append(rows[0])):
            encode_blank_image()
        embeddings.position_embedding = torch.nn.Embedding.from_pretrained(lookups[0])
        embeddings.num_patches_per_side = image_size // embeddings.patch_size
        model.config.vision_config.image_size = image_size


@torch.no_grad()
def center_position_embeddings(table: Tensor, patches_per_side: int) -> None:
    """Rewrite `table`, (grid size ** 2, hidden), for images smaller than the pretraining size.

    The stock model spreads a small image's patches over its whole position grid. Adjacent patches
    then get distant positions, and the few high-norm positions that its attention relies on are
    skipped. This maps the image to a central window of the grid, with those positions in the
    window's corners. Only weights change, so a server that runs the stock model agrees.
    """
    grid_size = round(len(table) ** 0.5)
    if patches_per_side >= grid_size:
        return
    start = (grid_size - patches_per_side) // 2
    center = slice(start, start + patches_per_side)
    window = table.unflatten(0, (grid_size, grid_size))[center, center].clone()
    window[_CORNER_INDICES] = table[table.float().norm(dim=1).topk(4).indices]
    # Patch i looks up row i * grid_size / patches_per_side, which rounding may lower by one.
    patch_indices = (torch.arange(grid_size) + 1) * patches_per_side // grid_size
    patch_indices = patch_indices.clamp(max=patches_per_side - 1)
    table.copy_(window[patch_indices][:, patch_indices].flatten(0, 1))
