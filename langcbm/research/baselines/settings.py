"""The names of the baselines, and the `baselines` and `clip` sections of params.yaml."""

import re
from collections.abc import Iterable
from typing import Literal, get_args

from pydantic import Field, field_validator

from langcbm.serialization import StrictModel
from langcbm.vlm.settings import Revision

BaselineName = Literal[
    "black-box",
    "cbm-independent",
    "cbm-independent-hard",
    "cbm-sequential",
    "cbm-sequential-hard",
    "cbm-joint",
    "cbm-joint-hard",
    "cem",
    "prob-cbm",
    "hard-ar",
]
BASELINE_NAMES: tuple[BaselineName, ...] = get_args(BaselineName)
BASELINE_TITLES: dict[BaselineName, str] = {
    "black-box": "Black box",
    "cbm-independent": "CBM, independent",
    "cbm-independent-hard": "CBM, independent, hard",
    "cbm-sequential": "CBM, sequential",
    "cbm-sequential-hard": "CBM, sequential, hard",
    "cbm-joint": "CBM, joint",
    "cbm-joint-hard": "CBM, joint, hard",
    "cem": "CEM",
    "prob-cbm": "ProbCBM",
    "hard-ar": "Hard AR CBM",
}

_CLASS_PLACEHOLDER = "{class}"
_NUMBER_PREFIX = re.compile(r"^\d+\.(?=[^\W\d])")  # 001.Black_footed_Albatross
_WORD_SEPARATOR = re.compile(r"_|(?<=\w)\+(?=\w)")  # killer+whale


class ResNetSettings(StrictModel):
    """A ResNet in transformers' format. All its weights train, with AdamW."""

    model: str = "microsoft/resnet-50"
    revision: Revision = None
    learning_rate: float = Field(default=1e-4, gt=0)


class BaselineSettings(StrictModel):
    """The `baselines` section of params.yaml. Other settings come from the SFT run."""

    backbone: Literal["vlm", "resnet"] = "vlm"
    learning_rate: float = Field(default=5e-4, gt=0)
    """Of the adapter on the VLM's vision encoder."""
    resnet: ResNetSettings = ResNetSettings()
    frozen: bool = False
    sample_images: int | None = Field(default=600, gt=0)
    joint_concept_weight: float = Field(default=0.01, gt=0)
    cem_concept_weight: float = Field(default=5, gt=0)


def group_by_shared_encoder(names: Iterable[BaselineName]) -> list[list[BaselineName]]:
    """Partition `names` into groups that each need one fine-tuned vision encoder."""
    groups: dict[str, list[BaselineName]] = {}
    for name in dict.fromkeys(names):
        is_two_stage_cbm = name.startswith(("cbm-independent", "cbm-sequential"))
        groups.setdefault("cbm" if is_two_stage_cbm else name, []).append(name)
    return list(groups.values())


class ClipSettings(StrictModel):
    """The `clip` section of params.yaml: the checkpoint, and the prompts for each class."""

    model: str
    """A local directory, or a Hugging Face name."""
    revision: Revision = None
    prompts: tuple[str, ...] = Field(default=(f"a photo of a {_CLASS_PLACEHOLDER}.",), min_length=1)
    """With several, a class's embedding is the mean of their embeddings."""
    names: dict[str, str] = Field(default_factory=dict)
    """Display names for labels that are codes, such as `mel: melanoma`."""

    @field_validator("prompts")
    @classmethod
    def _check_placeholders(cls, prompts: tuple[str, ...]) -> tuple[str, ...]:
        for prompt in prompts:
            if _CLASS_PLACEHOLDER not in prompt:
                raise ValueError(f"the prompt {prompt!r} must hold {_CLASS_PLACEHOLDER}")
        return prompts

    def format_prompts(self, label: str) -> list[str]:
        name = self.names.get(label) or _WORD_SEPARATOR.sub(" ", _NUMBER_PREFIX.sub("", label))
        return [prompt.replace(_CLASS_PLACEHOLDER, name) for prompt in self.prompts]
