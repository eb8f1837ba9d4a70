from langcbm.bottleneck.judge.hypotheses import NEGATIVE_CONTROL, HypothesisBuilder
from langcbm.bottleneck.judge.judge import select_claims
from langcbm.concepts.schema import Schema


def build_hypotheses(schema, statement, shortlist=True):
    control, *hypotheses = (
        HypothesisBuilder(schema, shortlist=shortlist).build_request(statement).hypotheses
    )
    assert control == NEGATIVE_CONTROL
    return [hypothesis.text for hypothesis in hypotheses]


def test_shortlist_selects_groups_with_common_stem(schema):
    assert build_hypotheses(schema, "bar is wide") == ["It has a bar.", "It has no bar."]
    assert len(build_hypotheses(schema, "bar is wide", shortlist=False)) == len(schema.concepts)
    assert len(build_hypotheses(schema, "a stripe crosses it")) == len(schema.concepts)


def test_shortlist_ignores_stem_common_to_most_groups():
    groups = {
        part: {"template": f"The bird's {part} is {{value}}.", "values": [part + "1", part + "2"]}
        for part in ("wing", "tail", "bill", "back")
    }
    assert len(build_hypotheses(Schema(groups=groups), "bird has a long tail")) == 2


def test_negated_hypothesis_is_built_only_for_mentioned_value(schema):
    denials = [text for text in build_hypotheses(schema, "ground is never navy") if " not " in text]
    assert denials == ["Ground is not navy."]
    assert not [text for text in build_hypotheses(schema, "ground is all navy") if " not " in text]


def test_list_items_are_formatted_as_sentences():
    wing = {"kind": "any-of", "template": "{value} wing", "values": ["red"], "none": "plain wing"}
    schema = Schema(list_lead="It has", groups={"wing": wing})
    assert (
        HypothesisBuilder(schema, shortlist=True).build_request("ruby wings").premise
        == "It has ruby wings."
    )
    assert build_hypotheses(schema, "no red wings")[:2] == [
        "It has red wing.",
        "It has not red wing.",
    ]


def test_select_claims_drops_affirmation_less_probable_than_denial(schema):
    request = HypothesisBuilder(schema, shortlist=True).build_request("ground is never navy")

    def select(denial, affirmation):
        scores = {"Ground is not navy.": denial, "Ground is light green.": affirmation}
        probabilities = [scores.get(hypothesis.text, 0) for hypothesis in request.hypotheses]
        return [
            (concept.value, is_affirmed)
            for concept, is_affirmed in select_claims(schema, request, probabilities, 0.9)
        ]

    assert select(0.99, 0.95) == [("blue", False)]
    assert select(0.95, 0.99) == [("light green", True)]
    assert select(0.8, 0.8) == []


def test_hypothesis_uses_nearest_phrasing():
    count = {
        "template": "The number of crossings is {value}.",
        "phrasings": ["The lines cross {value} times.", "The lines cross at {value} points."],
        "values": {"0": {"sentence": "Nothing crosses."}, "2": {"word": "two"}},
    }
    hypotheses = build_hypotheses(Schema(groups={"count": count}), "lines meet at some points")
    assert hypotheses == ["Nothing crosses.", "Lines cross at two points."]
