import random
from collections import Counter
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from langcbm.data.examples import UNLABELLED, Example, read_examples, write_examples
from langcbm.data.targets import (
    SftTargetSettings,
    TargetSettings,
    read_targets,
    split_targets,
    verbalize_examples,
    write_targets,
)
from langcbm.training.descriptions import sample_stratified
from tests.tiny import SCHEMA

ANNOTATION = {"colour": "blue", "bar": "no", "spots": ("red", "yellow")}
TRAIN = [Example(f"row {n}", f"{n}.png", str(n), "sky", "train", ANNOTATION) for n in range(10)]
ONE_PASS = SftTargetSettings(layout="one-pass", validation_images=12, seed=3)


def make_three_splits():
    splits = ["train", "test", "validation"] * 30
    return [replace(TRAIN[0], id=str(n), split=split) for n, split in enumerate(splits)]


def test_verbalize_reshuffles_every_example_in_each_epoch():
    targets = verbalize_examples(TRAIN, SCHEMA, TargetSettings(epochs=20))
    assert set(Counter((target.id, target.epoch) for target in targets).values()) == {1}
    assert len(targets) == 200
    texts = {target.text for target in targets if target.id == "row 0"}
    assert len(texts) > 10
    assert {frozenset(SCHEMA.split_statements(text)) for text in texts} == {
        frozenset(SCHEMA.split_statements(SCHEMA.format_description(ANNOTATION)))
    }


def test_verbalize_is_determined_by_seed():
    first, again, other = (
        verbalize_examples(TRAIN, SCHEMA, TargetSettings(epochs=1, seed=seed)) for seed in (0, 0, 1)
    )
    assert first == again != other


def test_verbalize_with_fixed_order_uses_schema_order():
    targets = verbalize_examples(TRAIN, SCHEMA, TargetSettings(epochs=2, order="fixed"))
    assert {target.text for target in targets} == {SCHEMA.format_description(ANNOTATION)}


def test_verbalize_for_one_pass_sft_puts_three_quarters_in_schema_order():
    settings = TargetSettings(epochs=40)
    shuffled = verbalize_examples(TRAIN, SCHEMA, settings)
    mixed = verbalize_examples(TRAIN, SCHEMA, settings, ONE_PASS)
    assert [(t.id, t.epoch) for t in mixed] == [(t.id, t.epoch) for t in shuffled]
    in_schema_order = SCHEMA.format_description(ANNOTATION)
    assert 0.7 < sum(target.text == in_schema_order for target in mixed) / len(mixed) < 0.85
    for target, original in zip(mixed, shuffled, strict=True):
        assert target.text in (in_schema_order, original.text)


def test_verbalize_for_sentences_layout_keeps_every_target_shuffled():
    settings = TargetSettings(epochs=5)
    sft = ONE_PASS.model_copy(update={"layout": "sentences"})
    expected = verbalize_examples(TRAIN, SCHEMA, settings)
    assert verbalize_examples(TRAIN, SCHEMA, settings, sft) == expected


def test_verbalize_draws_schema_order_from_sft_seed_in_training_order():
    examples, settings = make_three_splits(), TargetSettings(epochs=2)
    by_id = {example.id: example for example in examples}

    def select_sft_targets(sft):
        targets = verbalize_examples(examples, SCHEMA, settings, sft)
        train, validation = split_targets(by_id, targets, ONE_PASS)
        return [target.text for target in train + validation]

    rng, in_schema_order = random.Random(ONE_PASS.seed), SCHEMA.format_description(ANNOTATION)
    expected = [in_schema_order if rng.random() < 0.75 else t for t in select_sft_targets(None)]
    assert len(expected) == 2 * 30 + ONE_PASS.validation_images
    assert select_sft_targets(ONE_PASS) == expected


def test_verbalize_output_for_other_splits_does_not_depend_on_test_split():
    examples, settings = make_three_splits(), TargetSettings(epochs=1)
    without_test = [example for example in examples if example.split != "test"]
    expected = set(verbalize_examples(without_test, SCHEMA, settings, ONE_PASS))
    assert expected < set(verbalize_examples(examples, SCHEMA, settings, ONE_PASS))


def test_verbalize_stops_at_lower_of_epochs_and_max_images():
    assert len(verbalize_examples(TRAIN, SCHEMA, TargetSettings(epochs=0.3))) == 3
    assert len(verbalize_examples(TRAIN, SCHEMA, TargetSettings(epochs=9, max_images=25))) == 25


def test_verbalize_skips_example_without_annotation():
    blank = replace(TRAIN[0], annotation={})
    assert [
        t.id for t in verbalize_examples([blank, TRAIN[1]], SCHEMA, TargetSettings(epochs=1))
    ] == ["row 1"]


def test_parquet_round_trip_distinguishes_unknown_from_none(tmp_path):
    examples = [replace(TRAIN[0], annotation={"spots": ()}), replace(TRAIN[1], annotation={})]
    examples += [replace(TRAIN[2], patient="007", metadata={"site.name": "NA"})]
    targets = verbalize_examples(examples, SCHEMA, TargetSettings(epochs=1))
    write_examples(examples, tmp_path / "examples.parquet")
    write_targets(targets, tmp_path / "targets.parquet")
    assert read_examples(tmp_path / "examples.parquet") == examples
    assert read_targets(tmp_path / "targets.parquet") == targets


def make_examples(row_count, confirmed_count):
    return [
        replace(TRAIN[0], id=str(n), confirmed=n < confirmed_count)
        for n in range(row_count + confirmed_count)
    ]


@given(st.integers(0, 200), st.integers(1, 20), st.floats(0.01, 6), st.integers(1, 300))
def test_verbalize_puts_confirmed_examples_early_under_any_limit(row_count, count, epochs, limit):
    examples = make_examples(row_count, count)
    settings = TargetSettings(epochs=epochs, max_images=limit)
    draws = [(t.id, t.epoch) for t in verbalize_examples(examples, SCHEMA, settings)]
    plain = verbalize_examples([replace(e, confirmed=False) for e in examples], SCHEMA, settings)
    first = {(str(n), 0) for n in range(count)}
    assert sorted(draws) == sorted(first | {(t.id, t.epoch) for t in plain})
    assert first <= set(draws[: max(len(draws) // 4, 2 * count)])


def test_sample_stratified_includes_every_confirmed_example():
    sample = sample_stratified(make_examples(1000, 30), 50)
    assert sum(example.confirmed for example in sample) == 30
    assert len(sample) <= 80


def test_read_examples_returns_unlabelled_only_on_request(tmp_path):
    examples = [TRAIN[0], replace(TRAIN[1], label=UNLABELLED, confirmed=True)]
    write_examples(examples, tmp_path / "examples.parquet")
    assert read_examples(tmp_path / "examples.parquet") == examples[:1]
    assert read_examples(tmp_path / "examples.parquet", include_unlabelled=True) == examples
