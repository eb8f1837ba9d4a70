"""Evaluate check rules, which wrap Great Expectations expectations, on numeric observations."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Literal

import great_expectations as gx
import pandas as pd
from great_expectations.core.batch_definition import BatchDefinition
from great_expectations.data_context.types.base import (
    DataContextConfig,
    InMemoryStoreBackendDefaults,
    ProgressBarsConfig,
)
from great_expectations.expectations import (
    Expectation,
    ExpectColumnValuesToBeBetween,
    ExpectColumnValuesToNotBeNull,
)

CheckOutcome = Literal["failed", "warning", "passed", "skipped"]

_COLUMN = "value"


@dataclass(frozen=True, slots=True)
class Observation:
    """A value to check, and the message to report if it violates the rule."""

    value: float
    finding: str


@dataclass(frozen=True, slots=True)
class CheckRule:
    """An expectation, which `title` states. A violation fails if `is_blocking`, else warns."""

    title: str
    expectation: Expectation
    advice: str
    is_blocking: bool

    def check_observations(self, observations: Iterable[Observation]) -> "CheckResult":
        observed = list(observations)
        if not observed:
            # Great Expectations would report success for an empty table.
            return CheckResult(self, "skipped", ())
        table = pd.DataFrame({_COLUMN: [o.value for o in observed]}, dtype=float)
        batch = _get_batch_definition().get_batch({"dataframe": table})
        violating_indices: set[int] = set()
        # An expectation about values ignores nulls, so they need a separate one.
        for expectation in (self.expectation, ExpectColumnValuesToNotBeNull(column=_COLUMN)):
            validation = batch.validate(expectation, result_format="COMPLETE")
            if not validation.result:
                # An expectation that could not run, as on a missing column, reports no row.
                raise RuntimeError(f"Could not check {self.title!r}: {validation.exception_info}")
            violating_indices.update(validation.result["unexpected_index_list"])
        findings = tuple(observed[index].finding for index in sorted(violating_indices))
        if not findings:
            return CheckResult(self, "passed", ())
        return CheckResult(self, "failed" if self.is_blocking else "warning", findings)


@dataclass(frozen=True, slots=True)
class CheckResult:
    rule: CheckRule
    outcome: CheckOutcome
    findings: tuple[str, ...]


def expect_at_least(minimum: float) -> Expectation:
    return ExpectColumnValuesToBeBetween(column=_COLUMN, min_value=minimum)


def expect_at_most(maximum: float) -> Expectation:
    return ExpectColumnValuesToBeBetween(column=_COLUMN, max_value=maximum)


@cache
def _get_batch_definition() -> BatchDefinition:  # type: ignore[type-arg]
    """Return a batch definition from an in-memory context, which writes no files or Data Docs."""
    config = DataContextConfig(
        store_backend_defaults=InMemoryStoreBackendDefaults(),
        progress_bars=ProgressBarsConfig(globally=False),
        analytics_enabled=False,
    )
    context = gx.get_context(config, mode="ephemeral")
    asset = context.data_sources.add_pandas("checks").add_dataframe_asset("observations")
    return asset.add_batch_definition_whole_dataframe("all")
