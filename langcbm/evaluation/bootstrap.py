"""95% confidence intervals for functions of counts, from a seeded cluster bootstrap.

Patients are the resampling unit. The percentile interval is too narrow for small samples, so it is
widened to contain the Wilson interval.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, harmonic_mean
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from langcbm.scoring.metrics import Estimate

if TYPE_CHECKING:
    from langcbm.data.examples import Example

_RESAMPLE_COUNT = 1000
_SEED = 0
_ROW_BATCH_SIZE = 2048
_Z_SQUARED = NormalDist().inv_cdf(0.975) ** 2

BootstrapDraws = NDArray[np.float64]
"""Index 0 of the first axis is the original sample, then each resample. NaN is undefined."""


@dataclass(frozen=True)
class BootstrapStatistic:
    """A metric in every resample, with the sample sizes that bound its interval's width.

    Attributes:
        image_count: The number of images that it is computed on.
        trial_count: Its effective sample size if all predictions are independent.
        patient_count: Its effective sample size if each patient's outcomes are fully correlated.
    """

    draws: BootstrapDraws
    image_count: int
    trial_count: float
    patient_count: float

    @property
    def is_defined(self) -> bool:
        return not np.isnan(self.draws[0])

    @classmethod
    def from_columns(
        cls, draws: BootstrapDraws, totals: BootstrapDraws, patient_counts: NDArray[np.intp]
    ) -> list[Self]:
        """Build one for each column of `draws`. `totals` counts the rows behind that column."""
        columns = zip(draws.T, totals[0].tolist(), patient_counts.tolist(), strict=True)
        return [cls(column, int(total), total, patients) for column, total, patients in columns]

    @classmethod
    def from_mean(cls, terms: Sequence[Self], image_count: int, patient_count: int) -> Self:
        """Average the terms that are defined in each resample.

        A mean of k proportions over n_i trials has the variance of one over k^2 / sum(1 / n_i).
        """
        terms = [term for term in terms if term.is_defined]
        if not terms:
            return cls(np.full(1 + _RESAMPLE_COUNT, np.nan), 0, 0, 0)
        draws = np.column_stack([term.draws for term in terms])
        return cls(
            divide_or_nan(np.nansum(draws, axis=1), (~np.isnan(draws)).sum(axis=1)),
            image_count,
            len(terms) * harmonic_mean([term.trial_count for term in terms]),
            min(len(terms) * harmonic_mean([term.patient_count for term in terms]), patient_count),
        )

    def compute_estimate(self) -> Estimate | None:
        """Return the estimate, with an interval that contains the bootstrap's and Wilson's.

        The bootstrap cannot draw an outcome that the sample lacks, so alone it gives
        100-100% for one correct image.
        """
        if (percentiles := compute_percentile_estimate(self.draws)) is None:
            return None
        # If no resample differs, nothing shows that a patient's images are independent.
        is_constant = np.isclose(percentiles.low, percentiles.high)
        trial_count = self.patient_count if is_constant else self.trial_count
        low, high = _compute_wilson_interval(percentiles.value, trial_count)
        # A sample with an error must not get a higher lower bound than a sample with none.
        unobserved = _bound_unobserved_rate(self.patient_count)
        return Estimate(
            value=percentiles.value,
            low=min(percentiles.low, low, 1 - unobserved),
            high=max(percentiles.high, high, unobserved),
            count=self.image_count,
        )

    def estimate_difference(self, other: Self) -> Estimate | None:
        """Return `self - other`, both computed on the same resamples."""
        if (percentiles := compute_percentile_estimate(self.draws - other.draws)) is None:
            return None
        # Patients unlike any in the sample could all favour either model.
        unobserved = _bound_unobserved_rate(min(self.patient_count, other.patient_count))
        observed = (1 - unobserved) * percentiles.value
        return Estimate(
            value=percentiles.value,
            low=min(percentiles.low, observed - unobserved),
            high=max(percentiles.high, observed + unobserved),
            count=min(self.image_count, other.image_count),
        )


def resample_counts(
    events: Sequence[NDArray[np.bool_]], patients: Sequence[str | None]
) -> list[BootstrapDraws]:
    """Return each (rows, columns) array's column sums, with shape (1 + _RESAMPLE_COUNT, columns).

    Errors are correlated within a patient, so a patient's rows are resampled together. A row with
    no patient is resampled independently.
    """
    patient_indices = _index_patients(patients)
    weights = _draw_resample_weights(int(patient_indices.max()) + 1)
    edges = np.cumsum([event.shape[1] for event in events])
    totals = np.zeros((1 + _RESAMPLE_COUNT, edges[-1]))
    for start in range(0, len(patients), _ROW_BATCH_SIZE):
        rows = slice(start, start + _ROW_BATCH_SIZE)
        # float32 multiplies fast, and holds counts of this size exactly.
        block = np.hstack([event[rows] for event in events], dtype=np.float32)
        totals += weights.take(patient_indices[rows], axis=1).astype(np.float32) @ block
    return np.hsplit(totals, edges[:-1])


def count_patients_by_column(
    events: Sequence[NDArray[np.bool_]], patients: Sequence[str | None]
) -> list[NDArray[np.intp]]:
    """For each (rows, columns) array, count the patients that have a true row in each column."""
    patient_indices = _index_patients(patients)
    counts = []
    for event in events:
        rows, columns = event.nonzero()
        has_event = np.zeros(event.shape, bool)
        has_event[patient_indices[rows], columns] = True
        counts.append(has_event.sum(axis=0))
    return counts


def divide_or_nan(numerator: BootstrapDraws, denominator: BootstrapDraws) -> BootstrapDraws:
    return np.asarray(
        np.divide(
            numerator, denominator, out=np.full(numerator.shape, np.nan), where=denominator > 0
        )
    )


def compute_percentile_estimate(draws: BootstrapDraws) -> Estimate | None:
    """Return the metric and its 95% percentile interval, or None if it is undefined."""
    if np.isnan(draws[0]):
        return None
    low, high = np.nanpercentile(draws[1:], [2.5, 97.5])
    # With few patients, both percentiles can fall on one side of the point estimate.
    return Estimate(value=draws[0], low=min(low, draws[0]), high=max(high, draws[0]))


def count_patients(examples: Iterable[Example]) -> int:
    """Count the distinct patients. An image with no patient counts as one."""
    return len({row if e.patient is None else e.patient for row, e in enumerate(examples)})


def estimate_group_proportions(
    examples: Sequence[Example], members: NDArray[np.bool_], hits: NDArray[np.bool_]
) -> list[Estimate | None]:
    """Estimate, for each column of `members` (rows, groups), the fraction of rows in `hits`.

    The estimate of an empty group is None.
    """
    patients = [example.patient for example in examples]
    totals, hit_totals = resample_counts([members, members & hits[:, None]], patients)
    [patient_counts] = count_patients_by_column([members], patients)
    statistics = BootstrapStatistic.from_columns(
        divide_or_nan(hit_totals, totals), totals, patient_counts
    )
    return [statistic.compute_estimate() for statistic in statistics]


def _compute_wilson_interval(value: float, trial_count: float) -> tuple[float, float]:
    prior = _Z_SQUARED / trial_count
    centre = (value + prior / 2) / (1 + prior)
    half_width = (prior * value * (1 - value) + prior**2 / 4) ** 0.5 / (1 + prior)
    return max(centre - half_width, 0), min(centre + half_width, 1)


def _bound_unobserved_rate(trial_count: float) -> float:
    """Return the upper 95% bound on the rate of an outcome that no trial had."""
    return _compute_wilson_interval(0, trial_count)[1]


def _index_patients(patients: Sequence[str | None]) -> NDArray[np.intp]:
    """Number the patients from 0. A row with no patient gets a separate index."""
    indices: dict[str | int, int] = {}
    keys = (row if patient is None else patient for row, patient in enumerate(patients))
    return np.array([indices.setdefault(key, len(indices)) for key in keys], np.intp)


def _draw_resample_weights(patient_count: int) -> NDArray[np.uint8]:
    generator = np.random.default_rng(_SEED)
    weights = np.ones((1 + _RESAMPLE_COUNT, patient_count), np.uint8)
    for resample in weights[1:]:
        resample[:] = np.bincount(
            generator.integers(patient_count, size=patient_count), minlength=patient_count
        )
    return weights
