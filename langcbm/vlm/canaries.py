"""Canaries: synthetic images and the trained VLM's completions, which identify it on a server.

Two runs of one model diverge where two tokens nearly tie, because kernels round differently. So a
completion is compared with the recorded one only up to its divergence. Its distance is the margin
of that tie, or the largest change in a log probability up to there if that is larger.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Literal, Self

import numpy as np

from langcbm.images.preprocessing import Pixels
from langcbm.serialization import StrictModel
from langcbm.vlm.outputs import Generation, Token, strip_whitespace

CANARY_COUNT = 32
CANARY_COUNT_WITH_LOGPROBS = 8
CANARY_TOKEN_COUNT = 24
"""How many tokens of each completion are recorded. Most completions have diverged by then."""
CANARY_LOGPROB_TOLERANCE = 0.5
"""How far rounding may change a token's log probability, in nats."""
MAX_CANARY_MISMATCH_FRACTION = 0.25

_RECORDED_MARGIN_NATS = 3.0  # below the chosen token
_COMPARED_MARGIN_NATS = 2.0  # rarer tokens are noisier, and may be missing from the server's list


class Canaries(StrictModel):
    """`canaries.json`. It also holds the values that a client cannot compute without the VLM."""

    format_version: Literal[1] = 1
    prompt_tokens: int | None
    max_tokens: int
    end: str
    """The text of the EOS token."""
    answers: list[list[Token]]
    """The completion for each canary image, indexed by seed."""

    @classmethod
    def from_generations(
        cls, generations: Sequence[Generation], max_tokens: int, eos_token: str
    ) -> Self:
        completions = [
            [_trim_alternatives(token) for token in generation.tokens[:CANARY_TOKEN_COUNT]]
            for generation in generations
        ]
        return cls(
            prompt_tokens=generations[0].prompt_token_count,
            max_tokens=max_tokens,
            end=eos_token,
            answers=completions,
        )

    def compute_distance(self, seed: int, generation: Generation) -> float:
        """Return the smallest change of a log probability that would explain `generation`."""
        recorded = self.answers[seed]
        text = strip_whitespace(generation.text + (self.end if generation.is_finished else ""))
        shifts = _compute_logprob_shifts(recorded, generation.tokens)
        return max(_compute_divergence_margin(recorded, text), *shifts, 0)


def create_canary_image(seed: int, size: int) -> Pixels:
    """Draw discs, rings and bars on a plain background, with integers only for reproducibility."""
    numbers = list(hashlib.shake_128(f"canary {seed}".encode()).digest(64))
    y, x = np.indices((size, size)) * 256 // size
    pixels = np.full((size, size, 3), numbers[:3], np.uint8)
    for start in range(8, 8 * (3 + numbers[3] % 6), 8):
        shape, center_x, center_y, extent, slant, *color = numbers[start : start + 8]
        dx, dy, radius = x - 48 - center_x * 5 // 8, y - 48 - center_y * 5 // 8, 16 + extent // 3
        disc = dx**2 + dy**2 < radius**2
        ring = disc & (dx**2 + dy**2 > radius**2 // 2)
        bar = abs(dx * (slant - 128) + dy * (128 - abs(slant - 128))) < 24 * radius
        pixels[(disc, ring, bar)[shape % 3]] = color
    return pixels


def _trim_alternatives(token: Token) -> Token:
    alternatives = [
        (text, round(logprob, 3))
        for text, logprob in token.others
        if logprob > token.logprob - _RECORDED_MARGIN_NATS
    ]
    return Token(token.text, round(token.logprob, 3), alternatives)


def _compute_divergence_margin(recorded: Sequence[Token], text: str) -> float:
    """Return the recorded token's lead over the alternative with which `text` diverges from it."""
    token_texts = [strip_whitespace(token.text) for token in recorded]
    offsets = list(accumulate(map(len, token_texts), initial=0))
    mismatches = [
        i for i, piece in enumerate(token_texts) if not text.startswith(piece, offsets[i])
    ]
    if not mismatches:
        return 0
    # The texts may agree for longer than the tokens do: `granule`, ` type` against `granules`.
    margins = (
        token.logprob - logprob
        for token, offset in zip(recorded[: mismatches[0] + 1], offsets, strict=False)
        for alternative, logprob in token.others
        if text.startswith(strip_whitespace(alternative), offset)
        and offset + len(strip_whitespace(alternative)) > offsets[mismatches[0]]
    )
    return min(margins, default=math.inf)


def _compute_logprob_shifts(
    recorded: Sequence[Token], generated: Sequence[Token]
) -> Iterable[float]:
    """Yield the change in each probable token's log probability, until the completions diverge."""
    for expected, actual in zip(recorded, generated, strict=False):
        candidates = [
            (strip_whitespace(text), logprob)
            for text, logprob in [(actual.text, actual.logprob), *actual.others]
        ]
        for text, logprob in [(expected.text, expected.logprob), *expected.others]:
            if logprob > expected.logprob - _COMPARED_MARGIN_NATS:
                matches = [p for candidate, p in candidates if candidate == strip_whitespace(text)]
                shift_if_unlisted = max(0, logprob - min(p for _, p in candidates))
                yield min((abs(p - logprob) for p in matches), default=shift_if_unlisted)
        if strip_whitespace(expected.text) != strip_whitespace(actual.text):
            return
