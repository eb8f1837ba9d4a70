"""Collates targets and their images into the tensors of one training step."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from langcbm.concepts.schema import Schema, encode_concept_labels
from langcbm.data.examples import Example
from langcbm.data.targets import Target
from langcbm.errors import LangCBMError
from langcbm.images.decode import load_pixels
from langcbm.images.preprocessing import ImageSettings, Pixels
from langcbm.images.source import UnreadableImageError
from langcbm.training.augmentation import Augmentation
from langcbm.vlm.backbone import Backbone

IGNORE_INDEX = -100


@dataclass(frozen=True)
class SftCollator:
    """A batch depends only on its rows, so a resumed run gets the batches of an unbroken one."""

    backbone: Backbone
    schema: Schema
    examples: Mapping[str, Example]
    targets: Sequence[Target]
    image_settings: ImageSettings
    augmentation: Augmentation
    seed: int

    def __call__(self, rows: Sequence[Mapping[str, int]]) -> dict[str, Tensor]:
        """Each row holds the `index` of a target. Only the completion and EOS have labels."""
        backbone = self.backbone
        targets = [self.targets[row["index"]] for row in rows]
        completions = backbone.encode_completions([target.text for target in targets])
        sequences = [
            torch.tensor(backbone.prompt_ids + completion + self._get_suffix_ids(target))
            for target, completion in zip(targets, completions, strict=True)
        ]
        labels = pad_sequence(sequences, batch_first=True, padding_value=IGNORE_INDEX)
        is_token = labels != IGNORE_INDEX
        input_ids = labels.masked_fill(~is_token, backbone.eos_token_id)
        labels[:, : len(backbone.prompt_ids)] = IGNORE_INDEX
        text_inputs = {"input_ids": input_ids, "attention_mask": is_token.long(), "labels": labels}
        return text_inputs | self.collate_images(rows)

    def collate_images(self, rows: Sequence[Mapping[str, int]]) -> dict[str, Tensor]:
        """Collate the pixel values and the concept labels only; skip tokenization."""
        targets = [self.targets[row["index"]] for row in rows]
        examples = [self.examples[target.id] for target in targets]
        return {
            "pixel_values": self.load_pixel_values(targets),
            "concept_labels": build_concept_label_tensor(examples, self.schema),
        }

    def load_pixel_values(self, targets: Sequence[Target]) -> Tensor:
        load_images = TargetImageLoader(
            self.examples, self.image_settings, self.augmentation, self.seed
        )
        return self.backbone.to_pixel_values(load_images(targets))

    def _get_suffix_ids(self, target: Target) -> list[int]:
        """Return EOS: LLaVA's chat template appends none, so the model would never learn to stop.

        A partially confirmed example gets no EOS, which would train the model to stop early.
        """
        example = self.examples[target.id]
        is_partial = example.confirmed and len(example.annotation) < len(self.schema.groups)
        return [] if is_partial else [self.backbone.eos_token_id]


@dataclass(frozen=True)
class TargetImageLoader:
    """Loads the preprocessed image of each target. Only training images are augmented."""

    examples: Mapping[str, Example]
    image_settings: ImageSettings
    augmentation: Augmentation
    seed: int

    def __call__(self, targets: Sequence[Target]) -> Pixels:
        return np.stack([self._load_pixels(target) for target in targets])

    def _load_pixels(self, target: Target) -> Pixels:
        example = self.examples[target.id]
        augment = partial(self._augment_image, target) if example.split == "train" else None
        return load_example_pixels(example, self.image_settings, augment)

    def _augment_image(self, target: Target, image: Image.Image) -> Image.Image:
        rng = random.Random(f"{self.seed} {target.epoch} {target.id}")
        return self.augmentation.apply(image, self.image_settings, rng)


def load_example_pixels(
    example: Example,
    settings: ImageSettings,
    augment: Callable[[Image.Image], Image.Image] | None = None,
) -> Pixels:
    """Raises LangCBMError, naming the example, if its image is unreadable."""
    try:
        return load_pixels(example.image, settings, augment)
    except UnreadableImageError as error:
        raise LangCBMError(f"{example.id}: {example.image}: {error}") from error


def build_concept_label_tensor(examples: Sequence[Example], schema: Schema) -> Tensor:
    """Return shape (examples, values): 1 or 0, and NaN for a group that is not annotated."""
    return torch.from_numpy(
        encode_concept_labels([example.annotation for example in examples], schema)
    )
