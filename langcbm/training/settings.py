"""The `training`, `grpo` and `extractor` sections of params.yaml, importable without torch."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from langcbm.serialization import StrictModel
from langcbm.vlm.settings import Revision, resolve_model_directory


class TrainingSettings(StrictModel):
    """The `training` section of params.yaml."""

    mode: Literal["sft", "rl", "sft-then-rl"]
    comparison_images: int | None = Field(gt=0)

    @property
    def has_sft(self) -> bool:
        return self.mode != "rl"

    @property
    def has_grpo(self) -> bool:
        return self.mode != "sft"


class OptimizationSettings(StrictModel):
    """The keys that the `sft` and `grpo` sections have in common."""

    learning_rate: float = Field(gt=0)
    weight_decay: float = Field(ge=0)
    schedule: Literal["linear", "cosine"]
    warmup: float = Field(ge=0, lt=1)
    batch_size: int = Field(gt=0)
    activation_checkpointing: bool
    seed: int


class GrpoSettings(OptimizationSettings):
    """The `grpo` section of params.yaml."""

    reward: Literal["judge", "match"]
    epochs: float = Field(gt=0)
    max_images: int | None = Field(gt=0)
    generations: int = Field(ge=2)
    temperature: float = Field(gt=0)
    top_p: float = Field(gt=0, le=1)
    beta: float = Field(ge=0)
    skip_ties: bool
    checkpoint_steps: int = Field(gt=0)


class ExtractorSettings(StrictModel):
    """The `extractor` section of params.yaml."""

    kind: Literal["distilled", "matching", "judge"] = "distilled"
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    revision: Revision = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
    layers: int = Field(default=4, ge=1)
    steps: int | None = Field(default=None, ge=1)
    learning_rate: float = Field(default=4e-4, gt=0)
    threshold: float = Field(default=0.8, ge=0.5, lt=1)
    seed: int = Field(default=0, ge=0)

    def resolve_encoder_directory(self) -> Path:
        return resolve_model_directory(
            self.encoder, self.revision, "extractor.encoder", "extractor.revision"
        )
