import math

import pytest
from great_expectations.expectations import ExpectColumnValuesToBeInSet

from langcbm.data.checks.rules import CheckRule, Observation, expect_at_least

POSITIVE_RULE = CheckRule("Positive", expect_at_least(1), "", is_blocking=True)


def test_check_observations_reports_every_violating_row():
    check = POSITIVE_RULE.check_observations(Observation(n % 2, f"row {n}") for n in range(1000))
    assert check.outcome == "failed"
    assert check.findings == tuple(f"row {n}" for n in range(0, 1000, 2))


@pytest.mark.parametrize(
    "expectation", [expect_at_least(1), ExpectColumnValuesToBeInSet(column="value", value_set=[1])]
)
@pytest.mark.parametrize("others", [[], [Observation(1, "valid")]])
def test_check_observations_rejects_null_value(expectation, others):
    check = CheckRule("One", expectation, "", is_blocking=False).check_observations(
        [*others, Observation(math.nan, "null")]
    )
    assert (check.outcome, check.findings) == ("warning", ("null",))


def test_check_observations_skips_empty_input():
    assert POSITIVE_RULE.check_observations([]).outcome == "skipped"
    assert POSITIVE_RULE.check_observations([Observation(1, "")]).outcome == "passed"


def test_check_observations_raises_on_missing_column():
    rule = CheckRule(
        "Typo", ExpectColumnValuesToBeInSet(column="valeu", value_set=[1]), "", is_blocking=True
    )
    with pytest.raises(RuntimeError, match="valeu"):
        rule.check_observations([Observation(1, "")])
