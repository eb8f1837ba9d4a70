"""The judge against one generation for each concept and sample, with one model and one prompt.

A sample is like a warmed-up model's: a sentence for each group in random order, some reworded.
The rewordings come from the small development set, so they repeat more than a real model's do.
The rows without the cache do not depend on that.
"""

import argparse
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mean

import torch
from judge_choice import DEVELOPMENT, MODELS, load_preset_schema

from langcbm.bottleneck.judge.hypotheses import Hypothesis, HypothesisBuilder, JudgeRequest
from langcbm.bottleneck.judge.judge import Judge, open_judge
from langcbm.bottleneck.judge.local import InstructionScorer, load_local_scorer
from langcbm.bottleneck.judge.settings import JudgeSettings
from langcbm.concepts.schema import Concept, Schema
from langcbm.concepts.statements import normalize_statement


@dataclass(frozen=True)
class Sample:
    text: str
    stated: frozenset[Concept]


@dataclass(frozen=True)
class Run:
    seconds: float
    """For one sample."""
    judgments: list[bool]
    """For each sample, then each concept: whether it is affirmed."""


def draw_sample(preset: str, schema: Schema, reworded: float, rng: random.Random) -> Sample:
    chosen = {}
    for concepts in rng.sample(list(schema.concepts_by_group.values()), len(schema.groups)):
        free = [
            (concept, sentence)
            for concept in concepts
            for sentence, labels in DEVELOPMENT[preset].items()
            if [label for label in labels if label[0] != "?"] == [concept.name]
        ]
        exact = [(concept, concept.sentence) for concept in concepts]
        concept, sentence = rng.choice(free if free and rng.random() < reworded else exact)
        chosen[concept] = sentence
    return Sample(schema.join_statements(list(chosen.values())), frozenset(chosen))


def time_method(method: Callable[[str], list[bool]], samples: Sequence[Sample]) -> Run:
    start = time.perf_counter()
    judgments = [judgment for sample in samples for judgment in method(sample.text)]
    return Run((time.perf_counter() - start) / len(samples), judgments)


def compute_agreement(first: Sequence[bool], second: Sequence[bool]) -> float:
    """Over the samples that both have."""
    return mean(a == b for a, b in zip(first, second, strict=False))


class Methods:
    """Each says which concepts a sample's text affirms."""

    def __init__(self, settings: JudgeSettings, schema: Schema) -> None:
        scorer = load_local_scorer(settings.resolve_directory())
        if not isinstance(scorer, InstructionScorer):
            raise SystemExit(f"{settings.model} cannot generate. Name an instruction model.")
        self._scorer, self._settings, self._schema = scorer, settings, schema
        format_sentence = HypothesisBuilder(schema, shortlist=False).format_sentence
        self._hypotheses = tuple(
            Hypothesis(format_sentence(normalize_statement(concept.sentence)), (concept, True))
            for concept in schema.concepts
        )
        self._cached_judge = self._new_judge()

    def affirm_by_generation(self, text: str) -> list[bool]:
        return [self._generates_yes(text, hypothesis.text) for hypothesis in self._hypotheses]

    def affirm_by_logits(self, text: str) -> list[bool]:
        return [
            yes > 0.5
            for yes in next(self._scorer.score_requests([JudgeRequest(text, self._hypotheses)]))
        ]

    def affirm_uncached(self, text: str) -> list[bool]:
        return self._affirmed(self._new_judge(), text)

    def affirm_cached(self, text: str) -> list[bool]:
        return self._affirmed(self._cached_judge, text)

    def _generates_yes(self, text: str, hypothesis: str) -> bool:
        model = self._scorer.model
        ids = torch.tensor([self._scorer.encode_prompt(text, hypothesis)], device=model.device)
        (written,) = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=2, do_sample=False
        )
        answer = written if model.config.is_encoder_decoder else written[ids.shape[1] :]
        words: str = self._scorer.tokenizer.decode(answer, skip_special_tokens=True)
        return words.strip().lower().startswith("yes")

    def _new_judge(self) -> Judge:
        judge = open_judge(self._settings, self._schema)
        judge.scorer = self._scorer
        return judge

    def _affirmed(self, judge: Judge, text: str) -> list[bool]:
        claims = {
            claim
            for statement_claims in judge.match_statements(
                self._schema.split_statements(text)
            ).values()
            for claim in statement_claims
        }
        return [(concept, True) in claims for concept in self._schema.concepts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=DEVELOPMENT, default="wbcatt")
    parser.add_argument("--model", default="google/flan-t5-base")
    parser.add_argument("--threshold", type=float, default=0.8)
    parser.add_argument("--reworded", type=float, default=0.25, help="fraction of sentences")
    parser.add_argument("--generations", type=int, default=220, help="how many to time")
    parser.add_argument("--samples", type=int, default=128, help="how many the cache sees")
    options = parser.parse_args()

    schema, rng = load_preset_schema(options.preset), random.Random(0)
    samples = [
        draw_sample(options.preset, schema, options.reworded, rng) for _ in range(options.samples)
    ]
    timed_samples = samples[: max(1, options.generations // len(schema.concepts))]
    revision = MODELS.get(options.model)
    methods = Methods(
        JudgeSettings(model=options.model, revision=revision, threshold=options.threshold), schema
    )
    methods.affirm_by_logits("Warm up.")
    baseline = time_method(methods.affirm_by_generation, timed_samples)
    runs = {
        "one generation for each concept": baseline,
        "the same questions, batched logits": time_method(methods.affirm_by_logits, timed_samples),
        "the judge, without its cache": time_method(methods.affirm_uncached, timed_samples),
        f"the judge, over {len(samples)} samples": time_method(methods.affirm_cached, samples),
    }
    expected = [concept in sample.stated for sample in timed_samples for concept in schema.concepts]
    print(
        f"{options.model}, {options.reworded:.0%} of sentences reworded, {len(expected)} judgments"
    )
    print(f"{'':36}{'s/sample':>10}{'speed-up':>10}{'as generated':>14}{'as labelled':>13}")
    for name, run in runs.items():
        print(
            f"{name:36}{run.seconds:10.3f}{baseline.seconds / run.seconds:10.1f}"
            f"{compute_agreement(run.judgments, baseline.judgments):14.1%}"
            f"{compute_agreement(run.judgments, expected):13.1%}"
        )


if __name__ == "__main__":
    main()
