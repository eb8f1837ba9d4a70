"""The readout interface and the types that readouts return. Nothing here needs torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from langcbm.concepts.schema import Annotation, Schema
from langcbm.images.preprocessing import Pixels

TOP_LOGPROB_COUNT = 20
"""How many candidate tokens are kept at each decoding step: vLLM's default maximum."""

ReadoutName = Literal["one-pass", "one-pass-int8", "generate"]

GroupLogits = Mapping[str, Mapping[str, float]]
"""By group and value: log odds in an any-of group, and log probabilities in other groups."""


@dataclass(frozen=True, slots=True)
class VlmOutput:
    """The VLM's output for one image."""

    description: str
    finished: bool = True
    """False if generation reached the token limit before the EOS token."""
    logits: GroupLogits = field(default_factory=dict)
    embedding: NDArray[np.float32] | None = field(default=None, compare=False)
    """The mean image token. Used for OOD detection, so it can only withhold a label."""
    appearance: NDArray[np.float32] | None = field(default=None, compare=False)
    """The image's color and texture features, which are used as `embedding` is."""
    rejection: str = ""
    """Why a VLM server rejects this image while it accepts others. `description` is then empty."""


class Readout(Protocol):
    """A strategy for getting descriptions from a VLM."""

    batch_size: int

    def describe_images(self, pixels: Pixels) -> list[VlmOutput]: ...


class ConditionalReadout(Readout, Protocol):
    """A readout that can condition the other groups on the values in `fixed_values`."""

    def describe_images(
        self, pixels: Pixels, fixed_values: Annotation | None = None
    ) -> list[VlmOutput]: ...


@dataclass(frozen=True, slots=True)
class Token:
    """One generated token. canaries.json stores these fields by name."""

    text: str
    logprob: float
    others: Sequence[tuple[str, float]]
    """The most probable alternative tokens, with their log probabilities."""


@dataclass(frozen=True, slots=True)
class Generation:
    """A completion with its log probabilities, in the form that every back end can provide."""

    text: str
    is_finished: bool
    tokens: Sequence[Token] = ()
    """Includes the EOS token. Empty if the back end gives no log probabilities."""
    prompt_token_count: int | None = None

    @property
    def has_logprobs(self) -> bool:
        return bool(self.tokens) and all(token.others for token in self.tokens)


def select_most_probable_values(schema: Schema, logits: GroupLogits) -> Annotation:
    """Return each group's argmax, or in an any-of group every value with a positive logit."""
    return {
        name: tuple(value for value, logit in value_logits.items() if logit > 0)
        if schema.groups[name].is_multi_label
        else max(value_logits, key=value_logits.__getitem__)
        for name, value_logits in logits.items()
    }


def strip_whitespace(text: str) -> str:
    """Remove whitespace and partial characters, which back ends decode differently in a token."""
    return "".join(text.split()).replace("\ufffd", "")
