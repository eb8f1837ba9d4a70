"""The settings of supervised fine-tuning (SFT)."""

from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from langcbm.data.targets import SftTargetSettings
from langcbm.images.preprocessing import ImageSettings
from langcbm.serialization import StrictModel
from langcbm.training.augmentation import Augmentation
from langcbm.training.lora import LoraSettings
from langcbm.training.settings import OptimizationSettings
from langcbm.vlm.settings import VlmSettings


class SftSettings(OptimizationSettings, SftTargetSettings):
    """The `sft` section of params.yaml."""

    model_config = ConfigDict(extra="forbid")

    description_share: float = Field(ge=0, le=1)
    balance: float = Field(ge=0, le=1)
    tower_first: bool
    language_images: int = Field(gt=0)
    probe_share: float = Field(ge=0, le=1)
    optimizer: Literal["muon", "adamw"]
    language_learning_rate: float = Field(gt=0)
    evaluations: int = Field(gt=0)
    patience: int = Field(gt=0)

    @property
    def uses_probe_distillation(self) -> bool:
        return self.tower_first and self.layout == "one-pass" and self.probe_share > 0


class SftRunConfig(StrictModel):
    """Every section of params.yaml that affects the SFT adapter."""

    vlm: VlmSettings
    image: ImageSettings
    augment: Augmentation
    lora: LoraSettings
    sft: SftSettings

    @model_validator(mode="after")
    def _check_vision_pretraining_has_adapters(self) -> Self:
        if self.sft.tower_first and (self.lora.vision == "none" or not self.lora.connector):
            raise ValueError("sft.tower_first needs lora.vision and lora.connector, and one is off")
        return self
