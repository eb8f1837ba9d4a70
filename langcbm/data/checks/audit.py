"""Run all data checks, and report the results as a self-contained HTML file or terminal text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from langcbm.bottleneck.extractor import Extractor
from langcbm.bottleneck.extractor_graph import export_extractor
from langcbm.concepts.schema import Schema
from langcbm.data.checks.balance import Prevalence, check_balance, count_prevalence
from langcbm.data.checks.integrity import check_integrity
from langcbm.data.checks.rules import (
    CheckOutcome,
    CheckResult,
    CheckRule,
    Observation,
    expect_at_least,
)
from langcbm.data.checks.targets import (
    ORDER_SIGNIFICANCE_LEVEL,
    OrderStatistics,
    check_ordering,
    check_round_trip,
    measure_ordering,
)
from langcbm.data.examples import SPLITS, Example, Split, filter_by_split
from langcbm.data.targets import Target
from langcbm.reporting import render_template
from langcbm.serialization import StrictModel

_ORACLE_ACCURACY_RULE = CheckRule(
    "The true concepts predict the label",
    expect_at_least(1),
    "The label follows from the concepts alone. Add the concepts that tell the classes apart.",
    is_blocking=False,
)
_MIN_EXPECTED_COUNT = 5
"""The report omits observed/expected ratios below this expected count: they are mostly noise."""


class CheckSettings(StrictModel):
    """The `checks` section of params.yaml."""

    min_examples: int = Field(default=5, ge=0)


@dataclass(frozen=True, slots=True)
class OracleAccuracy:
    """The validation accuracy of a classifier whose input is the annotated concepts."""

    image_count: int
    correct_count: int
    majority_correct_count: int
    """The correct predictions of a baseline that always predicts the majority training class."""
    balanced_accuracy: float | None
    """None unless every training class has a validation image."""
    class_sizes: Mapping[str, int]
    """The validation image count of each class that occurs in training or validation."""


@dataclass(frozen=True, slots=True)
class DataAudit:
    """The check results, and the statistics that the report shows."""

    checks: Sequence[CheckResult]
    split_sizes: Mapping[Split, int]
    prevalences: Sequence[Prevalence]
    """The label's prevalence, then each group's."""
    ordering: OrderStatistics
    fixed_order: bool
    oracle_accuracy: OracleAccuracy | None

    def filter_checks(self, outcome: CheckOutcome) -> list[CheckResult]:
        return [check for check in self.checks if check.outcome == outcome]


def run_checks(
    schema: Schema,
    examples: Sequence[Example],
    targets: Sequence[Target],
    settings: CheckSettings,
    *,
    fixed_order: bool,
    schema_order_fraction: float = 0.0,
    oracle_accuracy: OracleAccuracy | None = None,
) -> DataAudit:
    """Run every check, also after a failure, so that the user can fix all problems at once.

    `schema_order_fraction` of `targets` are expected in schema order, and the others shuffled.
    Measuring `oracle_accuracy` fits a classifier, so the caller does it, with
    `measure_oracle_accuracy`. If it is None, its check is skipped.
    """
    extractor = Extractor(export_extractor(schema), schema)
    prevalences = count_prevalence(schema, examples)
    texts = (target.text for target in targets)
    ordering = measure_ordering(extractor, schema, texts, schema_order_fraction)
    checks = [
        *check_integrity(examples),
        check_round_trip(extractor, examples, targets),
        check_ordering(ordering, fixed_order=fixed_order),
        *check_balance(prevalences, settings.min_examples),
        check_oracle_accuracy(oracle_accuracy),
    ]
    split_sizes = {split: len(filter_by_split(examples, split)) for split in SPLITS}
    return DataAudit(checks, split_sizes, prevalences, ordering, fixed_order, oracle_accuracy)


def check_oracle_accuracy(oracle_accuracy: OracleAccuracy | None) -> CheckResult:
    """Warn unless the annotated concepts predict the label better than the majority class does."""
    if oracle_accuracy is None:
        return _ORACLE_ACCURACY_RULE.check_observations([])
    correct_count, image_count = oracle_accuracy.correct_count, oracle_accuracy.image_count
    baseline_count = oracle_accuracy.majority_correct_count
    finding = (
        f"the true concepts give the right label for {correct_count} of {image_count} "
        f"validation images, and always naming the commonest class does for {baseline_count}"
    )
    return _ORACLE_ACCURACY_RULE.check_observations(
        [Observation(correct_count - baseline_count, finding)]
    )


def write_audit_report(audit: DataAudit, notes: Sequence[str], path: Path) -> None:
    """Write the HTML report. `notes` are the messages of `prepare`, such as dropped rows."""
    html = render_template(
        "langcbm.data.checks",
        "report.html.jinja",
        audit=audit,
        notes=notes,
        splits=SPLITS,
        significance_level=ORDER_SIGNIFICANCE_LEVEL,
        min_expected_count=_MIN_EXPECTED_COUNT,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(html, encoding="utf-8")


def summarize_check(check: CheckResult, limit: int) -> str:
    """Format the violated rule, its first `limit` findings and its advice for the terminal."""
    lines = [f"- {finding}" for finding in check.findings[:limit]]
    if len(check.findings) > limit:
        lines.append(f"- and {len(check.findings) - limit:,} more")
    heading = f"{check.outcome.capitalize()}: expected that {check.rule.title.lower()}."
    return "\n  ".join([heading, *lines, check.rule.advice])
