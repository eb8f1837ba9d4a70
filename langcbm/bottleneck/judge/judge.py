"""The judge: converts entailment probabilities into claims, and caches these judgments.

The cache can be saved to a file, so that no later stage or run scores a statement again.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

from langcbm.bottleneck.judge.hypotheses import (
    EntailmentScorer,
    HypothesisBuilder,
    JudgeRequest,
    get_paraphrases,
)
from langcbm.bottleneck.judge.settings import JudgeSettings
from langcbm.concepts.claims import Claim, Claims, is_contradictory
from langcbm.concepts.schema import Schema
from langcbm.concepts.statements import normalize_statement
from langcbm.errors import LangCBMError, format_list, require_extra
from langcbm.files import atomic_write
from langcbm.serialization import StrictModel


class Judge:
    """A `StatementMatcher` that loads its model lazily and scores each statement only once.

    The model receives only the normalized statement, so a judgment does not depend on which
    variant of the statement came first.
    """

    def __init__(self, settings: JudgeSettings, schema: Schema, cached_judgments: Claims) -> None:
        self._settings = settings
        self._schema = schema
        self._hypothesis_builder = HypothesisBuilder(schema, shortlist=settings.shortlist)
        self._concepts_by_paraphrase = {
            text: c for c in schema.concepts for text in get_paraphrases(c)
        }
        self._cache = {
            normalize_statement(text): (text, claims) for text, claims in cached_judgments.items()
        }

    @property
    def judgments(self) -> Claims:
        """All cached judgments, each keyed by one original variant of its statement."""
        return dict(self._cache.values())

    @cached_property
    def scorer(self) -> EntailmentScorer:
        """Imported lazily: the remote scorer needs httpx, and the local one needs torch."""
        if self._settings.url is not None:
            from langcbm.bottleneck.judge.remote import RemoteScorer

            return RemoteScorer(self._settings)
        with require_extra("vlm", "A judge without a `url`"):
            from langcbm.bottleneck.judge.local import load_local_scorer
        return load_local_scorer(self._settings.resolve_directory())

    def match_statements(self, statements: Sequence[str]) -> Claims:
        """Return an entry for every statement. An unmatched statement has no claims."""
        normalized_texts = {statement: normalize_statement(statement) for statement in statements}
        self._judge_statements(
            {
                normalized: text
                for text, normalized in normalized_texts.items()
                if normalized not in self._cache
            }
        )
        return {
            statement: self._cache[normalized][1]
            for statement, normalized in normalized_texts.items()
        }

    def _judge_statements(self, statements: dict[str, str]) -> None:
        """Add `statements`, a map from normalized text to original text, to the cache."""
        requests: dict[str, JudgeRequest] = {}
        for normalized, statement in statements.items():
            if concept := self._concepts_by_paraphrase.get(normalized):
                self._cache[normalized] = (statement, ((concept, True),))
            elif request := self._hypothesis_builder.build_request(normalized):
                requests[normalized] = request
            else:
                self._cache[normalized] = (statement, ())
        if not requests:
            return
        scores = self.scorer.score_requests(list(requests.values()))
        for (normalized, request), probabilities in zip(requests.items(), scores, strict=True):
            claims = select_claims(self._schema, request, probabilities, self._settings.threshold)
            self._cache[normalized] = (statements[normalized], claims)


class UncachedJudge(Judge):
    """Keeps only the last call's judgments, for a long-lived caller that has a bounded cache."""

    def match_statements(self, statements: Sequence[str]) -> Claims:
        self._cache.clear()
        return super().match_statements(statements)


def open_judge(
    settings: JudgeSettings, schema: Schema, cached_judgments: Claims | None = None
) -> Judge:
    """`cached_judgments` must come from the same settings and schema. They are not recomputed."""
    return Judge(settings, schema, cached_judgments or {})


def select_claims(
    schema: Schema, request: JudgeRequest, probabilities: Sequence[float], threshold: float
) -> tuple[Claim, ...]:
    """Return the claims whose probability exceeds `threshold`.

    Return none if the model accepts the negative control, or accepts contradictory claims.
    """
    accepted: defaultdict[str, dict[Claim, float]] = defaultdict(dict)
    for hypothesis, probability in zip(request.hypotheses, probabilities, strict=True):
        if hypothesis.claim is None:
            if probability > min(threshold, 0.5):
                return ()
        elif probability > threshold:
            accepted[hypothesis.claim[0].group][hypothesis.claim] = probability
    all_claims = tuple(claim for claims in accepted.values() for claim in claims)
    if is_contradictory(schema, all_claims):
        return ()
    return tuple(
        claim
        for group, claims in accepted.items()
        for decision in schema.groups[group].split_decisions(list(claims))
        for claim in _keep_dominant_polarity(decision, claims)
    )


def _keep_dominant_polarity(
    claims: Sequence[Claim], probabilities: Mapping[Claim, float]
) -> list[Claim]:
    """Keep either the affirmations or the denials, whichever has the most probable claim.

    An affirmation makes the denials redundant. If it is less probable than a denial, the model
    only inferred it from that denial.
    """
    _, is_affirmed = max(claims, key=lambda claim: (probabilities[claim], claim[1]))
    return [claim for claim in claims if claim[1] == is_affirmed]


class _JudgmentFile(StrictModel):
    version: Literal[1]
    verdicts: dict[str, dict[str, bool]]
    """By statement, then by `group=value`: true affirms and false denies."""


def write_judgments(claims: Claims, path: Path) -> None:
    """Write atomically, so that an interrupted write leaves the previous file intact."""
    judgments = {
        statement: {concept.name: is_affirmed for concept, is_affirmed in claims[statement]}
        for statement in sorted(claims)
    }
    with atomic_write(path) as temporary_path:
        _JudgmentFile(version=1, verdicts=judgments).write_json(temporary_path)


def read_judgments(path: Path, schema: Schema) -> Claims:
    """Raises LangCBMError for a corrupt file, or one that names concepts not in `schema`."""
    judgments = _JudgmentFile.read_json(path).verdicts
    concepts = {concept.name: concept for concept in schema.concepts}
    names = {name for by_concept in judgments.values() for name in by_concept}
    if unknown := names - set(concepts):
        raise LangCBMError(
            f"{path} names concepts not in the schema: {format_list(sorted(unknown))}."
        )
    return {
        statement: tuple((concepts[name], is_affirmed) for name, is_affirmed in by_concept.items())
        for statement, by_concept in judgments.items()
    }
