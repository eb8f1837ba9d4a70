"""Matching, the judge and the distilled extractor, side by side on the paraphrase test set.

    python benchmarks/extractors.py wbcatt=DIRECTORY cub=DIRECTORY lines=DIRECTORY [--no-judge]

A DIRECTORY holds the distilled extractor for that schema. Without `=DIRECTORY` it is left out. The
judge is the one in ./params.yaml. paraphrases/README.md defines the metrics.
"""

import argparse
import csv
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from langcbm.bottleneck.extractor import Extractor, open_extractor
from langcbm.bottleneck.extractor_graph import export_extractor
from langcbm.concepts.claims import Claim, StatementMatcher
from langcbm.concepts.schema import Schema
from langcbm.evaluation.bootstrap import (
    BootstrapDraws,
    compute_percentile_estimate,
    resample_counts,
)
from langcbm.scoring.metrics import Estimate

BENCHMARKS = Path(__file__).resolve().parent
SCHEMAS = {
    "wbcatt": BENCHMARKS.parent / "pipelines/presets/wbcatt/concepts.yaml",
    "cub": BENCHMARKS.parent / "pipelines/presets/cub/concepts.yaml",
    "lines": BENCHMARKS.parent / "pipelines/presets/lines/concepts.yaml",
}
KINDS = ("rewording", "negation", "two-concepts", "hedge", "near-miss", "irrelevant")
WARM_UP = "This sentence makes a model load before the clock starts."


@dataclass(frozen=True)
class Paraphrase:
    kind: str
    sentence: str
    claims: tuple[Claim, ...]
    allowed: tuple[Claim, ...]
    """What the sentence also entails, which counts neither for nor against."""


class ClaimCounts(NamedTuple):
    """The claims of one sentence."""

    right: int
    false: int
    missed: int


@dataclass(frozen=True)
class Trial:
    """One extractor's pass over some sentences."""

    claim_counts: list[tuple[str, ClaimCounts]]
    """Each sentence's kind and counts."""
    seconds: float


@dataclass(frozen=True)
class Scores:
    """None where there is nothing to divide by."""

    precision: Estimate | None
    recall: Estimate | None
    f1: Estimate | None
    false_claims: Estimate | None
    false_sentences: Estimate | None


def read_paraphrases(name: str, schema: Schema) -> list[Paraphrase]:
    concepts = {concept.name: concept for concept in schema.concepts}

    def claims(cell: str) -> tuple[Claim, ...]:
        labels = filter(None, cell.split("; "))
        return tuple((concepts[x.removeprefix("not ")], not x.startswith("not ")) for x in labels)

    with (BENCHMARKS / f"paraphrases/{name}.csv").open(encoding="utf-8", newline="") as file:
        return [
            Paraphrase(row["kind"], row["sentence"], claims(row["claims"]), claims(row["allowed"]))
            for row in csv.DictReader(file)
        ]


def count_claims(schema: Schema, paraphrase: Paraphrase, claims: Iterable[Claim]) -> ClaimCounts:
    """Compare `claims` with the labels by meaning. Whatever the labels do not support is false."""
    made, labelled = _normalize_claims(schema, claims), _normalize_claims(schema, paraphrase.claims)
    supported = labelled | _normalize_claims(schema, paraphrase.allowed)
    supported |= _get_implied_denials(schema, supported)
    made -= _get_implied_denials(schema, made)
    labelled -= _get_implied_denials(schema, labelled)
    return ClaimCounts(len(made & labelled), len(made - supported), len(labelled - made))


def _normalize_claims(schema: Schema, claims: Iterable[Claim]) -> set[Claim]:
    """Where a group has only two concepts, denying one becomes affirming the other."""
    restated = set()
    for concept, is_affirmed in claims:
        others = [other for other in schema.concepts_by_group[concept.group] if other != concept]
        restated.add(
            (others[0], True) if not is_affirmed and len(others) == 1 else (concept, is_affirmed)
        )
    return restated


def _get_implied_denials(schema: Schema, claims: Iterable[Claim]) -> set[Claim]:
    """An affirmed concept excludes its group's others, but any-of values exclude only "none"."""
    return {
        (other, False)
        for concept, is_affirmed in claims
        for other in schema.concepts_by_group[concept.group]
        if is_affirmed and other != concept
        if not schema.groups[concept.group].is_multi_label or None in (concept.value, other.value)
    }


def compute_scores(claim_counts: Sequence[ClaimCounts]) -> Scores:
    """Sentences are resampled whole, since a sentence's claims err together."""
    columns = np.array([(*entry, entry.false > 0, 1) for entry in claim_counts])
    [totals] = resample_counts([columns], [None] * len(claim_counts))
    right, false, missed, false_sentences, sentences = totals.T
    return Scores(
        precision=_estimate_ratio(right, right + false),
        recall=_estimate_ratio(right, right + missed),
        f1=_estimate_ratio(2 * right, 2 * right + false + missed),
        false_claims=_estimate_ratio(false, right + false),
        false_sentences=_estimate_ratio(false_sentences, sentences),
    )


def _estimate_ratio(numerator: BootstrapDraws, denominator: BootstrapDraws) -> Estimate | None:
    return (
        compute_percentile_estimate(numerator / np.where(denominator > 0, denominator, np.nan))
        if denominator[0]
        else None
    )


def run_trial(
    matcher: StatementMatcher, schema: Schema, paraphrases: Sequence[Paraphrase]
) -> Trial:
    """`matcher` must be newly opened, so that its cache is empty."""
    matcher.match_statements([WARM_UP])
    start = time.perf_counter()
    claims = matcher.match_statements([paraphrase.sentence for paraphrase in paraphrases])
    seconds = time.perf_counter() - start
    claim_counts = [
        (p.kind, count_claims(schema, p, claims.get(p.sentence, ()))) for p in paraphrases
    ]
    return Trial(claim_counts, seconds)


def pool_trials(trials: Sequence[Trial]) -> Trial:
    return Trial([row for t in trials for row in t.claim_counts], sum(t.seconds for t in trials))


def summarize_trial(trial: Trial) -> dict[str, str]:
    """One extractor's column of the table, by row title."""
    claim_counts = [entry for _, entry in trial.claim_counts]
    scores = compute_scores(claim_counts)
    column = {
        "Sentences": str(len(claim_counts)),
        "Claims right / false / missed": " / ".join(map(str, np.sum(claim_counts, axis=0))),
        "Precision": _format_percent(scores.precision),
        "Recall": _format_percent(scores.recall),
        "F1": _format_percent(scores.f1),
        "Wrong assertions, of claims made": _format_percent(scores.false_claims),
        "Sentences with a false claim": _format_percent(scores.false_sentences),
    }
    for kind in KINDS:
        scores = compute_scores(
            [entry for its_kind, entry in trial.claim_counts if its_kind == kind]
        )
        if scores.recall is not None:
            column[f"{kind}: F1"] = _format_percent(scores.f1)
        column[f"{kind}: sentences with a false claim"] = _format_percent(scores.false_sentences)
    return column | {"Sentences a second": f"{len(claim_counts) / trial.seconds:,.2f}"}


def _format_percent(estimate: Estimate | None) -> str:
    return f"{estimate.value:.1%} ({estimate.low:.1%} to {estimate.high:.1%})" if estimate else "-"


def print_table(title: str, trials: dict[str, Trial]) -> None:
    columns = [summarize_trial(trial) for trial in trials.values()]
    rows = [[title, *trials], ["---"] * (1 + len(trials))]
    rows += [[row, *(column[row] for column in columns)] for row in columns[0]]
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n", end="\n\n", flush=True)


def open_matchers(
    schema: Schema, directory: str, judge: bool
) -> Iterator[tuple[str, StatementMatcher]]:
    """The judge comes last, so that a broken directory fails before the long wait."""
    yield "matching", Extractor(export_extractor(schema), schema)
    if directory:
        yield "distilled", open_extractor(Path(directory), schema)
    if judge:
        from langcbm.bottleneck.judge.judge import open_judge
        from langcbm.bottleneck.judge.settings import JudgeSettings

        yield "judge", open_judge(JudgeSettings.from_params("judge"), schema)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sets", nargs="+", metavar="NAME[=DIRECTORY]", help=", ".join(SCHEMAS))
    parser.add_argument("--no-judge", action="store_true", help="skip the judge, which is slow")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth sentence")
    options = parser.parse_args(arguments)
    directories = {
        name: directory for name, _, directory in (s.partition("=") for s in options.sets)
    }
    for name, directory in directories.items():
        if name not in SCHEMAS:
            parser.error(f"there is no set {name!r}. Sets: {', '.join(SCHEMAS)}.")
        if directory and not Path(directory).is_dir():
            parser.error(f"{directory} is not a directory.")

    by_extractor: defaultdict[str, list[Trial]] = defaultdict(list)
    for name, directory in directories.items():
        schema = Schema.load(SCHEMAS[name])
        paraphrases = read_paraphrases(name, schema)[:: options.every]
        matchers = open_matchers(schema, directory, judge=not options.no_judge)
        trials = {title: run_trial(matcher, schema, paraphrases) for title, matcher in matchers}
        print_table(name, trials)
        for title, trial in trials.items():
            by_extractor[title].append(trial)
    if len(directories) > 1:
        # An extractor that missed a set would be pooled over other sentences than its neighbours.
        complete = {
            title: entry for title, entry in by_extractor.items() if len(entry) == len(directories)
        }
        print_table("pooled", {title: pool_trials(entry) for title, entry in complete.items()})


if __name__ == "__main__":
    main()
