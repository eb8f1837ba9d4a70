from functools import cache

import pytest

from benchmarks.extractors import (
    KINDS,
    SCHEMAS,
    ClaimCounts,
    Paraphrase,
    Trial,
    compute_scores,
    count_claims,
    main,
    open_matchers,
    pool_trials,
    read_paraphrases,
    run_trial,
)
from langcbm.concepts.claims import is_contradictory
from langcbm.concepts.schema import Schema
from langcbm.concepts.statements import normalize_statement

MIN_CLAIM_COUNTS = {"rewording": 1, "negation": 1, "two-concepts": 2}

TOY = Schema.parse(
    {
        "groups": {
            "size": {"template": "It is {value}.", "values": ["big", "small"]},
            "shape": {"template": "It is {value}.", "values": ["round", "oval", "square"]},
            "colour": {
                "kind": "any-of",
                "template": "It is {value}.",
                "values": ["red", "blue"],
                "none": "It has no colour.",
            },
        }
    },
    "the toy schema",
)


@cache
def load_paraphrases(name):
    schema = Schema.load(SCHEMAS[name])
    return schema, read_paraphrases(name, schema)


def parse_claims(text):
    concepts = {concept.value or "none": concept for concept in TOY.concepts}
    return tuple((concepts[word.lstrip("-")], word[0] != "-") for word in text.split())


@pytest.mark.parametrize("name", SCHEMAS)
def test_each_paraphrase_is_one_statement_with_consistent_labels(name):
    schema, paraphrases = load_paraphrases(name)
    for paraphrase in paraphrases:
        sentence, claims = paraphrase.sentence, paraphrase.claims
        assert schema.split_statements(sentence) == [sentence]
        if paraphrase.kind in MIN_CLAIM_COUNTS:
            assert len(set(claims)) >= MIN_CLAIM_COUNTS[paraphrase.kind], sentence
        else:
            assert not claims, sentence
        assert not set(claims) & set(paraphrase.allowed), sentence
        if claims:
            assert not is_contradictory(schema, claims + paraphrase.allowed), sentence


@pytest.mark.parametrize("name", SCHEMAS)
def test_each_paraphrase_set_has_every_kind_and_affirms_every_value(name):
    schema, paraphrases = load_paraphrases(name)
    assert {paraphrase.kind for paraphrase in paraphrases} == set(KINDS)
    affirmed = {concept for p in paraphrases for concept, is_affirmed in p.claims if is_affirmed}
    assert affirmed == {concept for concept in schema.concepts if concept.value is not None}


def test_paraphrase_sets_have_at_least_600_distinct_sentences():
    sentences = [
        normalize_statement(p.sentence) for name in SCHEMAS for p in load_paraphrases(name)[1]
    ]
    assert len(set(sentences)) == len(sentences) >= 600


@pytest.mark.parametrize(
    ("labelled", "allowed", "predicted", "expected_counts"),
    [
        ("round", "", "round", (1, 0, 0)),
        ("round big", "", "oval big", (1, 1, 1)),
        ("", "", "-round", (0, 1, 0)),
        # With two values, denying one is affirming the other.
        ("big", "", "-small", (1, 0, 0)),
        ("-big", "", "small -big", (1, 0, 0)),
        ("big", "", "big -big", (1, 1, 0)),
        # An implied denial is neither credited, nor wrong, nor missed.
        ("round", "", "round -oval -square", (1, 0, 0)),
        ("round", "", "-oval", (0, 0, 1)),
        ("round -oval", "", "round", (1, 0, 0)),
        ("round", "", "oval -round -square", (0, 1, 1)),
        ("-round", "", "oval -round", (0, 1, 1)),
        ("round", "", "-round", (0, 1, 1)),
        # Any-of values exclude only "none".
        ("red", "", "red -blue", (1, 1, 0)),
        ("red", "", "red -none", (1, 0, 0)),
        ("", "none", "-red -blue", (0, 0, 0)),
        ("big", "round", "big round", (1, 0, 0)),
        ("big", "round", "big", (1, 0, 0)),
        ("big", "round", "-oval -round", (0, 1, 1)),
    ],
)
def test_count_claims_compares_by_meaning(labelled, allowed, predicted, expected_counts):
    paraphrase = Paraphrase("rewording", "", parse_claims(labelled), parse_claims(allowed))
    assert count_claims(TOY, paraphrase, parse_claims(predicted)) == expected_counts


def test_compute_scores_matches_worked_example():
    scores = compute_scores(
        [ClaimCounts(2, 0, 0), ClaimCounts(1, 2, 1), ClaimCounts(0, 0, 2), ClaimCounts(0, 0, 0)]
    )
    assert scores.precision.value == pytest.approx(3 / 5)
    assert scores.recall.value == pytest.approx(3 / 6)
    assert scores.f1.value == pytest.approx(6 / 11)
    assert scores.false_claims.value == pytest.approx(2 / 5)
    assert scores.false_sentences.value == pytest.approx(1 / 4)
    assert scores.f1.low < scores.f1.value < scores.f1.high


def test_compute_scores_has_no_precision_without_claims():
    scores = compute_scores([ClaimCounts(0, 0, 1)])
    assert (scores.precision, scores.false_claims, scores.f1.value) == (None, None, 0)


def test_run_trial_counts_claims_per_sentence():
    [(_, matcher)] = open_matchers(TOY, "", judge=False)
    paraphrases = [
        Paraphrase("negation", "It isn't small.", parse_claims("big"), ()),
        Paraphrase("rewording", "It is huge.", parse_claims("big"), ()),
        Paraphrase("near-miss", "It is red.", (), ()),
    ]
    expected = [("negation", (1, 0, 0)), ("rewording", (0, 0, 1)), ("near-miss", (0, 1, 0))]
    assert run_trial(matcher, TOY, paraphrases).claim_counts == expected


def test_pool_trials_sums_sentences_and_seconds():
    first, second = ("hedge", ClaimCounts(0, 1, 0)), ("negation", ClaimCounts(1, 0, 0))
    assert pool_trials([Trial([first], 1), Trial([second], 3)]) == Trial([first, second], 4)


def test_main_reports_every_sentence(capsys):
    main(["lines", "--no-judge"])
    table = capsys.readouterr().out
    assert table.startswith("| lines | matching |")
    assert f"| Sentences | {len(load_paraphrases('lines')[1])} |" in table
