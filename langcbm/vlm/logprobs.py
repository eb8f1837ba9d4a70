"""Computes each group's logits from a generation's token log probabilities, without a tokenizer.

As in the one-pass readout, only tokens that continue some sentence of the schema compete. A stated
sentence has the probability of its tokens. A competing sentence has the probability of each
alternative token that would have led towards it:

    The ground is -+- light 0.9 -+- blue  0.8     stated:    light blue   0.72
                   |             +- green 0.2     competing: light green  0.18
                   +- blue  0.1                   competing: blue         0.10

The continuation of an alternative token is unknown, so its probability is divided equally among the
sentences that it continues. A sentence that no listed token continues gets the probability of the
last listed token, which is its upper bound.

A model that was trained on shuffled sentences is also uncertain about their order. So if a
description is not in the schema's order, an alternative token that begins a later sentence does not
count as uncertainty about a value.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from itertools import accumulate
from string import ascii_letters

from langcbm.concepts.schema import Schema
from langcbm.vlm.outputs import Generation, GroupLogits, Token, VlmOutput, strip_whitespace

_MIN_PROBABILITY = 1e-20  # vLLM reports log(0) as -9999, and a logit must stay finite
_BLANK = " "
"""Represents a token with no text: the space before a number, or a part of a character."""

_Branch = tuple[float, Set[str]]
"""A probability, and the sentences that it applies to."""


@dataclass(slots=True)
class _Choice:
    """The probabilities along the tokens of one stated sentence, or of the description's end."""

    probability: float = 1.0
    alternatives: list[_Branch] = field(default_factory=list)
    upper_bounds: list[_Branch] = field(default_factory=list)
    stop_ratio: float = 0.0
    """The probability of ending the description instead, relative to continuing it."""

    def compute_ratios(self, competitors: Set[str]) -> dict[str, float]:
        """Return each competing sentence's probability, relative to this choice's."""
        mass = dict.fromkeys(competitors, _MIN_PROBABILITY)
        for probability, sentences in self.alternatives:
            for sentence in (reachable := sentences & competitors):
                mass[sentence] += probability / len(reachable)
        for bound, sentences in self.upper_bounds:
            for sentence in sentences & competitors:
                mass[sentence] = max(mass[sentence], bound)
        return {sentence: total / self.probability for sentence, total in mass.items()}

    def compute_total_ratio(self) -> float:
        """Return the probability of all alternatives together, relative to this choice's."""
        max_bound = max((bound for bound, _ in self.upper_bounds), default=_MIN_PROBABILITY)
        mass = max(sum(probability for probability, _ in self.alternatives), max_bound)
        return mass / self.probability + self.stop_ratio


class LogprobParser:
    """Sentences and tokens are compared after `strip_whitespace`."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._sentence_ranks = {
            strip_whitespace(concept.sentence): rank for rank, concept in enumerate(schema.concepts)
        }
        self._values_by_group = {
            name: {strip_whitespace(concept.sentence): concept.value for concept in concepts}
            for name, concepts in schema.concepts_by_group.items()
        }
        by_prefix = defaultdict(set)
        for sentence in self._sentence_ranks:
            for length in range(len(sentence) + 1):
                by_prefix[sentence[:length]].add(sentence)
                if sentence[length : length + 1] not in ascii_letters + ".":
                    by_prefix[sentence[:length] + _BLANK].add(sentence)
        if schema.list_lead is not None:
            # As an alternative to the final period, a comma could lead to any item.
            by_prefix[","] = set(self._sentence_ranks)
        self._sentences_by_prefix: dict[str, Set[str]] = dict(by_prefix)

    def parse_generation(self, generation: Generation) -> VlmOutput:
        logits = self._compute_logits(generation)
        return VlmOutput(generation.text.strip(), generation.is_finished, logits)

    def _compute_logits(self, generation: Generation) -> GroupLogits:
        """A group gets logits only if the description states it in the schema's exact sentences."""
        if not generation.has_logprobs:
            return {}
        statements = self._schema.split_statements(generation.text)
        stated = list(dict.fromkeys(map(strip_whitespace, statements)))
        choices, end_choice = self._trace_choices(stated, generation)
        logits = {}
        for name, values in self._values_by_group.items():
            group_stated = [sentence for sentence in stated if sentence in values]
            if not self._schema.groups[name].is_multi_label:
                if len(group_stated) == 1 and (sentence := group_stated[0]) in choices:
                    ratios = choices[sentence].compute_ratios(values.keys() - group_stated)
                    ratios[sentence] = 1.0
                    total = sum(ratios[s] for s in values)
                    logits[name] = {v: math.log(ratios[s] / total) for s, v in values.items() if v}
            elif group_stated and end_choice:
                # A stated value competes with all alternatives. An omitted value gets its highest
                # ratio at any point of the description.
                omitted = {s for s, value in values.items() if value and s not in group_stated}
                candidates = [c.compute_ratios(omitted) for c in (*choices.values(), end_choice)]
                ratios = {s: max(candidate[s] for candidate in candidates) for s in omitted}
                ratios |= {s: 1 / choices[s].compute_total_ratio() for s in group_stated}
                logits[name] = {v: math.log(ratios[s]) for s, v in values.items() if v}
        return logits

    def _trace_choices(
        self, stated: Sequence[str], generation: Generation
    ) -> tuple[dict[str, _Choice], _Choice | None]:
        """Return the choice of each stated sentence, and the choice to end the description.

        The latter is None unless the generation finished and every sentence was traced, since only
        then is it known which values were omitted.
        """
        tokens = generation.tokens
        token_texts = [strip_whitespace(token.text) for token in tokens]
        text, offsets = "".join(token_texts), [0, *accumulate(map(len, token_texts))]

        def find_token_index(offset: int) -> int:
            return min(bisect_left(offsets, offset), bisect_right(offsets, offset) - 1)

        ranks = [self._sentence_ranks[s] for s in stated if s in self._sentence_ranks]
        is_shuffled = ranks != sorted(ranks)
        stop_text = token_texts[-1] if self._schema.list_lead is None else "."
        choices, cursor = {}, len(strip_whitespace(self._schema.format_prefix([])))
        for index, sentence in enumerate(stated):
            if (start := text.find(sentence, cursor)) < 0:
                continue
            if sentence in self._sentence_ranks:
                first_index = find_token_index(start)
                leading_text = text[offsets[first_index] : start]
                later_sentences = set(stated[index + 1 :] if is_shuffled else ())
                choice = self._trace_choice(
                    sentence, tokens[first_index:], leading_text, later_sentences
                )
                choice.stop_ratio = _compute_token_ratio(
                    tokens[find_token_index(cursor)], stop_text
                )
                choices[sentence] = choice
            cursor = start + len(sentence)
        end_index = find_token_index(cursor)
        end_tokens = tokens[end_index:][:1] if self._schema.list_lead else tokens[-1:]
        if generation.is_finished and len(choices) == len(stated) and end_index < len(tokens):
            return choices, self._trace_choice(None, end_tokens, "", set())
        return choices, None

    def _trace_choice(
        self,
        sentence: str | None,
        tokens: Sequence[Token],
        leading_text: str,
        later_sentences: Set[str],
    ) -> _Choice:
        """Follow `tokens` until every other sentence has diverged from `sentence`.

        `leading_text` is the part of the first token that precedes `sentence`.
        """
        choice, text, candidates = _Choice(), "", self._sentences_by_prefix[""]
        for token in tokens:
            if candidates <= {sentence}:
                break
            # If a competing sentence is complete while this one continues, any other token ends it.
            completed = {text.removeprefix(leading_text)} & candidates - {sentence}
            branches = []
            for alternative, logprob in token.others:
                continued_text = text + (strip_whitespace(alternative) or _BLANK)
                if reachable := self._find_sentences(continued_text, leading_text) or completed:
                    branches.append((_to_probability(logprob), reachable))
            chosen_probability = _to_probability(token.logprob)
            scale = choice.probability / (chosen_probability + sum(p for p, _ in branches))
            choice.alternatives += [
                (probability * scale, sentences)
                for probability, sentences in branches
                if sentences.isdisjoint(later_sentences)
            ]
            text += strip_whitespace(token.text)
            remaining = self._find_sentences(text, leading_text) if sentence else frozenset()
            upper_bound = _to_probability(min(logprob for _, logprob in token.others))
            choice.upper_bounds.append((upper_bound * scale, candidates - remaining))
            choice.probability, candidates = chosen_probability * scale, remaining
        return choice

    def _find_sentences(self, text: str, leading_text: str) -> Set[str]:
        return self._sentences_by_prefix.get(text.removeprefix(leading_text), frozenset())


def _compute_token_ratio(token: Token, alternative_text: str) -> float:
    """Return the probability of the alternative `alternative_text`, relative to `token`'s."""
    probability = sum(
        _to_probability(logprob)
        for text, logprob in token.others
        if strip_whitespace(text) == alternative_text
    )
    return probability / _to_probability(token.logprob)


def _to_probability(logprob: float) -> float:
    return max(math.exp(min(logprob, 0)), _MIN_PROBABILITY)
