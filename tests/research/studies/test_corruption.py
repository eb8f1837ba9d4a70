import pytest

from langcbm.data.examples import Example
from langcbm.research.studies.adapters import corrupt_examples
from tests.tiny import SCHEMA

ANNOTATION = {"colour": "blue", "spots": ("red",)}
EXAMPLES = [Example(f"{n}", "", f"{n}", "sky", "train", ANNOTATION) for n in range(2000)]


@pytest.mark.parametrize("fraction", [0, 0.4, 1])
def test_corrupt_examples_resamples_given_fraction_uniformly(fraction):
    annotations = [
        example.annotation for example in corrupt_examples(EXAMPLES, SCHEMA, fraction, seed=0)
    ]
    assert all(annotation.keys() == ANNOTATION.keys() for annotation in annotations)
    changed = [
        sum(annotation["colour"] != "blue" for annotation in annotations),
        sum("red" not in annotation["spots"] for annotation in annotations),
        sum("yellow" in annotation["spots"] for annotation in annotations),
    ]
    expected = [fraction * 2 / 3, fraction / 2, fraction / 2]
    assert [count / len(annotations) for count in changed] == pytest.approx(expected, abs=0.03)


def test_higher_fraction_keeps_corruptions_of_lower():
    less, more = (corrupt_examples(EXAMPLES, SCHEMA, fraction, seed=0) for fraction in (0.3, 0.6))
    for one, other in zip(less, more, strict=True):
        assert one.annotation["colour"] in ("blue", other.annotation["colour"])


def test_corrupt_examples_leaves_held_out_splits_unchanged():
    held_out = [Example("1", "", "1", "sky", split, ANNOTATION) for split in ("validation", "test")]
    assert corrupt_examples(held_out, SCHEMA, 1, seed=0) == held_out
