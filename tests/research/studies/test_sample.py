from collections import Counter

from langcbm.data.examples import Example
from langcbm.research.studies.settings import SampleLimits, StudySample

LABELS = ["common"] * 299 + ["less"] * 100 + ["rare"]
EXAMPLES = [Example(f"{n}", "", f"{n}", label, "test", {}) for n, label in enumerate(LABELS)]


def sample_test_split(examples, *limits):
    sample_limits = (SampleLimits(train=None, validation=None, test=limit) for limit in limits)
    return StudySample.from_examples(examples, *sample_limits).test


def test_sample_keeps_every_class_and_its_proportion():
    assert Counter(e.label for e in sample_test_split(EXAMPLES, 41)) == {
        "common": 30,
        "less": 10,
        "rare": 1,
    }


def test_smaller_sample_is_prefix_of_larger_regardless_of_row_order():
    assert (
        sample_test_split(EXAMPLES[::-1], 100, 40)
        == sample_test_split(EXAMPLES, 100)[:40]
        == sample_test_split(EXAMPLES, 40, None)
    )
