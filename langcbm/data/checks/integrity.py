"""Check data integrity: readable images, no leakage between splits, and consistent labels."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from langcbm.concepts.schema import ConceptValue
from langcbm.data.checks.rules import (
    CheckResult,
    CheckRule,
    Observation,
    expect_at_least,
    expect_at_most,
)
from langcbm.data.examples import Example, Split, filter_by_split, filter_labelled
from langcbm.errors import format_list
from langcbm.images.decode import check_image, decode_image
from langcbm.images.source import UnreadableImageError
from langcbm.tables.normalization import describe_near_duplicates

ANNOTATED_SPLITS_RULE = CheckRule(
    "The train and validation splits have annotated images",
    expect_at_least(1),
    "Add annotated rows, or change how they are split.",
    is_blocking=True,
)
TEST_SPLIT_RULE = CheckRule(
    "There is a test split",
    expect_at_least(1),
    "Only validation figures will be reported, and those flatter a model that was chosen on them.",
    is_blocking=False,
)
READABLE_IMAGES_RULE = CheckRule(
    "Every image exists and decodes",
    expect_at_most(0),
    "Replace these files, or remove their rows.",
    is_blocking=True,
)
IMAGE_LEAKAGE_RULE = CheckRule(
    "No picture is in two splits",
    expect_at_most(1),
    "Keep one copy of each picture, or put all its copies in one split.",
    is_blocking=True,
)
PATIENT_LEAKAGE_RULE = CheckRule(
    "No patient is in two splits",
    expect_at_most(1),
    "Put all of a patient's images in one split.",
    is_blocking=True,
)
TRAINING_COVERAGE_RULE = CheckRule(
    "Every class has training images",
    expect_at_least(1),
    "Correct the label, move some of these rows to train, or remove them.",
    is_blocking=True,
)
MIN_CLASS_COUNT_RULE = CheckRule(
    "There are at least two classes",
    expect_at_least(2),
    "Check that the right column is the label.",
    is_blocking=True,
)
CONSISTENT_LABELS_RULE = CheckRule(
    "Rows with the same image have the same label",
    expect_at_most(0),
    "The classifier is taught both. Keep one row for each image, or correct the label.",
    is_blocking=False,
)
CONSISTENT_CONCEPTS_RULE = CheckRule(
    "Rows with the same image have the same concepts",
    expect_at_most(0),
    "The VLM is taught both. Keep one row for each image, or correct the cells.",
    is_blocking=False,
)
DISTINCT_CLASS_NAMES_RULE = CheckRule(
    "No class looks like a misspelling of another",
    expect_at_most(0),
    "Each spelling is trained as a separate class. Correct these labels if they mean the same.",
    is_blocking=False,
)


def check_integrity(examples: Sequence[Example]) -> list[CheckResult]:
    train_counts = Counter(
        example.label for example in filter_by_split(filter_labelled(examples), "train")
    )
    return [
        ANNOTATED_SPLITS_RULE.check_observations(
            [_count_annotated(examples, "train"), _count_annotated(examples, "validation")]
        ),
        TEST_SPLIT_RULE.check_observations([_count_annotated(examples, "test")]),
        READABLE_IMAGES_RULE.check_observations(
            Observation(
                bool(message := _find_image_error(e)), f"{format_example_name(e)}: {message}"
            )
            for e in examples
        ),
        IMAGE_LEAKAGE_RULE.check_observations(
            _count_splits_per_key(examples, "picture", lambda e: e.pixel_hash)
        ),
        PATIENT_LEAKAGE_RULE.check_observations(
            _count_splits_per_key(examples, "patient", lambda e: e.patient)
        ),
        TRAINING_COVERAGE_RULE.check_observations(
            Observation(
                train_counts[e.label],
                f"{format_example_name(e)}: no training image is of {e.label!r}",
            )
            for e in filter_labelled(examples)
        ),
        MIN_CLASS_COUNT_RULE.check_observations(
            Observation(len(train_counts), f"every training image is of {label!r}")
            for label in train_counts
        ),
        CONSISTENT_LABELS_RULE.check_observations(
            _find_conflicts(filter_labelled(examples), lambda e: {"label": e.label})
        ),
        CONSISTENT_CONCEPTS_RULE.check_observations(
            _find_conflicts(examples, lambda e: e.annotation)
        ),
        DISTINCT_CLASS_NAMES_RULE.check_observations(
            _find_misspelled_classes(filter_labelled(examples))
        ),
    ]


def format_example_name(example: Example) -> str:
    return f"{example.id} ({example.image})"


def _count_annotated(examples: Sequence[Example], split: Split) -> Observation:
    rows = filter_by_split(examples, split)
    finding = f"no row of the {split} split has a concept" if rows else f"{split} has no rows"
    return Observation(sum(bool(example.annotation) for example in rows), finding)


def _find_image_error(example: Example) -> str | None:
    if example.pixel_hash is not None and not Path(example.image).is_file():
        return "the file is gone"
    try:
        if example.pixel_hash is not None:
            # `prepare` has decoded it, and DVC reruns `prepare` when a project's image changes.
            check_image(example.image)
            return None
        decode_image(example.image)
    except UnreadableImageError as error:
        return str(error)
    return "unreadable when the data was prepared; run `dvc repro --force prepare`"


def _count_splits_per_key(
    examples: Sequence[Example], key_name: str, get_key: Callable[[Example], str | None]
) -> Iterator[Observation]:
    """Yield, for each example, the number of splits that contain its key.

    Findings name rows and `key_name`, never the key itself, which may be a patient id.
    """
    first_examples: defaultdict[str | None, dict[Split, Example]] = defaultdict(dict)
    keyed_examples = [example for example in examples if get_key(example) is not None]
    for example in keyed_examples:
        first_examples[get_key(example)].setdefault(example.split, example)
    for example in keyed_examples:
        splits = first_examples[get_key(example)]
        others = " and ".join(
            f"{format_example_name(other)} in {split}"
            for split, other in splits.items()
            if split != example.split
        )
        finding = (
            f"{format_example_name(example)} in {example.split}: the same {key_name} as {others}"
        )
        yield Observation(len(splits), finding)


def _find_conflicts(
    examples: Sequence[Example], get_values: Callable[[Example], Mapping[str, ConceptValue]]
) -> Iterator[Observation]:
    """Count each row's values that contradict an earlier row with the same pixels."""
    first_rows: dict[tuple[str, str], Example] = {}
    for example in examples:
        if example.pixel_hash is None:
            continue
        conflicts = []
        for name, value in get_values(example).items():
            first = first_rows.setdefault((example.pixel_hash, name), example)
            if (first_value := get_values(first)[name]) != value:
                conflicts.append(
                    f"{name} is {value!r}, but {first_value!r} in {format_example_name(first)}"
                )
        yield Observation(
            len(conflicts), f"{format_example_name(example)}: {format_list(conflicts, 3)}"
        )


def _find_misspelled_classes(examples: Sequence[Example]) -> Iterator[Observation]:
    row_ids = defaultdict(list)
    for example in examples:
        row_ids[example.label].append(example.id)
    findings = describe_near_duplicates({label: len(ids) for label, ids in row_ids.items()})
    for label, ids in row_ids.items():
        yield Observation(label in findings, f"{format_list(ids, 3)}: {findings.get(label)}")
