"""Data augmentation: random flips, rotations and shifts of a training image."""

import random
from typing import Literal

from PIL import Image, ImageOps
from pydantic import Field

from langcbm.images.preprocessing import ImageSettings
from langcbm.serialization import StrictModel


class Augmentation(StrictModel):
    """The `augment` section of params.yaml. All are off by default: each can alter a concept."""

    flip: bool = False
    rotate: Literal["none", "quarter", "any"] = "none"
    shift: float = Field(default=0, ge=0, le=0.5)
    """The maximum translation, as a fraction of the side of the square crop."""

    def apply(self, image: Image.Image, settings: ImageSettings, rng: random.Random) -> Image.Image:
        if self.flip and rng.random() < 0.5:
            image = ImageOps.mirror(image)
        if self.rotate != "none":
            image = image.rotate(90 * rng.randrange(4), expand=True)
        angle = rng.uniform(-45, 45) if self.rotate == "any" else 0
        max_shift = self.shift * settings.compute_square_side(image)
        dx, dy = (round(rng.uniform(-max_shift, max_shift)) for _ in range(2))
        return image.rotate(angle, Image.Resampling.BICUBIC, translate=(dx, dy))
