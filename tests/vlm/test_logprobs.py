import math
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langcbm.concepts.schema import Schema, to_value_tuple
from langcbm.vlm.logprobs import LogprobParser
from langcbm.vlm.outputs import Generation, Token
from tests.tiny import SCHEMA

NEGLIGIBLE_PROBABILITY = 1e-9
LIST_SCHEMA = Schema(
    list_lead="I see",
    groups={
        "wing": {"template": "{value}", "values": ["blue", "blue green", "red"]},
        "marks": {"kind": "any-of", "template": "{value}", "none": "plain", "values": ["x", "y"]},
    },
)


def make_generation(*steps, finished=True):
    """A step is certain text, or the probabilities of tokens with the chosen one first."""
    distributions = []
    for step in steps:
        is_certain = isinstance(step, str)
        distributions += (
            [{word: 1} for word in re.findall(r"</s>| ?\w+|.", step)] if is_certain else [step]
        )
    tokens = []
    for distribution in distributions:
        chosen, *others = [
            (text, math.log(p))
            for text, p in (distribution | {"~": NEGLIGIBLE_PROBABILITY}).items()
        ]
        tokens.append(Token(*chosen, others))
    return Generation("".join(t.text for t in tokens).removesuffix("</s>"), finished, tokens)


def exp_logits(group, *steps, schema=SCHEMA):
    """Return the group's probabilities, or its odds if it is an any-of group."""
    logits = LogprobParser(schema).parse_generation(make_generation(*steps)).logits[group]
    return pytest.approx({value: math.exp(logit) for value, logit in logits.items()}, abs=1e-6)


def test_competing_value_gets_probability_at_its_branch():
    first, second = {" light": 0.9, " blue": 0.1}, {" blue": 0.8, " green": 0.2}
    expected = {"blue": 0.1, "light blue": 0.72, "light green": 0.18}
    assert exp_logits("colour", " The ground is", first, second, ".</s>") == expected


def test_competing_values_split_common_token_and_other_words_do_not_compete():
    distribution = {" blue": 0.3, " light": 0.2, " purple": 0.25, " wide": 0.25}
    expected = {"blue": 0.6, "light blue": 0.2, "light green": 0.2}
    assert exp_logits("colour", " The ground is", distribution, ".</s>") == expected


def test_unlisted_value_is_bounded_by_last_listed_token():
    tokens = make_generation(" It has a bar.</s>").tokens
    tokens[2] = Token(" a", math.log(0.8), [(" one", math.log(0.1)), (" two", math.log(0.08))])
    logits = (
        LogprobParser(SCHEMA)
        .parse_generation(Generation("It has a bar.", True, tokens))
        .logits["bar"]
    )
    assert logits["no"] - logits["yes"] == pytest.approx(math.log(0.1))


def test_order_uncertainty_is_ignored_only_in_shuffled_description():
    steps = [" It has", {" a": 0.6, " no": 0.4}, " bar. It has no spot."]
    assert exp_logits("bar", *steps, " The ground is blue.</s>") == {"yes": 1, "no": 0}
    assert exp_logits("bar", " The ground is blue.", *steps, "</s>") == {"yes": 0.6, "no": 0.4}


def test_any_of_values_compete_with_stopping_and_each_other():
    last = [{" It": 0.75, "</s>": 0.25}, " has a red spot.", {"</s>": 0.8, " It": 0.2}]
    assert exp_logits("spots", " The ground is blue.", *last) == {"red": 3, "yellow": 0.25}
    either = [" It has a", {" red": 0.8, " yellow": 0.2}, " spot.</s>"]
    assert exp_logits("spots", *either) == {"red": 4, "yellow": 0.25}
    neither = [" It has", {" no": 0.75, " a": 0.25}, " spot.</s>"]
    assert exp_logits("spots", *neither) == {"red": 1 / 6, "yellow": 1 / 6}


def test_list_items_and_values_that_prefix_others_get_probabilities():
    longer = [" I see blue", {" green": 0.7, ",": 0.3}, ", plain.</s>"]
    assert exp_logits("wing", *longer, schema=LIST_SCHEMA) == {
        "blue": 0.3,
        "blue green": 0.7,
        "red": 0,
    }
    shorter = [" I see blue", {",": 0.6, " green": 0.4}, " plain.</s>"]
    assert exp_logits("wing", *shorter, schema=LIST_SCHEMA) == {
        "blue": 0.6,
        "blue green": 0.4,
        "red": 0,
    }
    marked = [" I see red", {",": 0.9, ".": 0.1}, " x", {".": 0.8, ",": 0.2}, "</s>"]
    assert exp_logits("marks", *marked, schema=LIST_SCHEMA) == {"x": 9, "y": 0.25}


def test_values_that_diverge_inside_character_or_after_space_get_probabilities():
    schema = Schema(groups={"g": {"template": "It is {value}.", "values": ["赤", "青", "pale"]}})
    steps = [" It is", {"": 0.6, "\ufffd": 0.3, " pale": 0.1}, {"赤": 1}, ".</s>"]
    assert exp_logits("g", *steps, schema=schema) == {"赤": 0.6, "青": 0.3, "pale": 0.1}


@pytest.mark.parametrize(
    ("text", "finished", "groups"),
    [
        (" The ground is navy. It has a bar. It has a red spot.</s>", True, {"bar"}),
        (" It has a bar. It has no bar. It has no spot.</s>", True, {"spots"}),
        (" It has a bar. It has a bar. The ground is blue.</s>", True, {"bar", "colour"}),
        (" It has a bar. It has a red spot.", False, {"bar"}),
        (" It has a bar. It has a red spot.", True, {"bar"}),
        ("</s>", True, set()),
    ],
)
def test_group_has_logits_only_if_stated_exactly(text, finished, groups):
    assert (
        set(LogprobParser(SCHEMA).parse_generation(make_generation(text, finished=finished)).logits)
        == groups
    )


def test_tokens_without_alternatives_or_of_another_text_give_no_logits():
    generation = make_generation(" It has a bar.</s>")
    for tokens in (
        [],
        [Token(t.text, 0, []) for t in generation.tokens],
        make_generation(" No.").tokens,
    ):
        output = LogprobParser(SCHEMA).parse_generation(Generation(generation.text, True, tokens))
        assert (output.description, output.logits) == ("It has a bar.", {})


@given(st.sampled_from([SCHEMA, LIST_SCHEMA]), st.randoms(use_true_random=False), st.booleans())
def test_certain_description_stays_certain_for_any_order_and_tokenization(schema, rng, spaces):
    annotation = {
        name: tuple(value for value in group.values if rng.random() < 0.5)
        if group.is_multi_label
        else rng.choice(list(group.values))
        for name, group in schema.groups.items()
    }
    sentences = [concept.sentence for concept in schema.get_stated_concepts(annotation)]
    text = schema.join_statements(rng.sample(sentences, len(sentences)))
    boundaries = sorted({0, len(text), *rng.sample(range(len(text)), rng.randrange(len(text)))})
    pieces = [text[start:end] for start, end in pairwise(boundaries)]
    tokens = make_generation(*({p if spaces else p.strip(): 1} for p in pieces), "</s>").tokens

    logits = LogprobParser(schema).parse_generation(Generation(text, True, tokens)).logits

    for name, expected_values in annotation.items():
        assert list(logits[name]) == list(schema.groups[name].values)
        assert {v for v, logit in logits[name].items() if logit > -10} == set(
            to_value_tuple(expected_values)
        )
