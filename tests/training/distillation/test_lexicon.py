import pytest
from hypothesis import given, settings

from langcbm.bottleneck.distilled import Gazetteer, split_words
from langcbm.concepts.schema import Schema
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.training.distillation.english import Stance
from langcbm.training.distillation.lexicon import OTHER_CLASS, Lexicon
from langcbm.training.distillation.phrases import Mention
from langcbm.training.distillation.sentences import SentenceGenerator
from langcbm.training.distillation.train import select_pseudo_labels
from tests.strategies import schemas
from tests.tiny import SCHEMA

CELLS = Lexicon(Schema.load(PACKAGE_DATA_DIRECTORY / "pipelines/presets/wbcatt/concepts.yaml"))
LINES = Lexicon(Schema.load(PACKAGE_DATA_DIRECTORY / "pipelines/presets/lines/concepts.yaml"))
BIRDS = Lexicon(Schema.load(PACKAGE_DATA_DIRECTORY / "pipelines/presets/cub/concepts.yaml"))
SHAPES = Lexicon(SCHEMA)
FURRY = {"kind": "yes-no", "values": {"1": {"sentence": "furry"}, "0": {"sentence": "not furry"}}}
ANIMALS = Lexicon(Schema(list_lead="This animal is", groups={"furry": FURRY}))
TUMOURS = Lexicon(
    Schema(
        groups={
            name: {"template": f"The {name} of the tumour is {{value}}.", "values": ["1", "2"]}
            for name in ("size", "type")
        }
    )
)


@pytest.mark.parametrize(
    ("lexicon", "assertion", "expected"),
    [
        (CELLS, ("nucleus", "round", True), ("nucleus_shape=unsegmented-round", True)),
        (CELLS, ("leukocyte", "spherical", False), ("cell_shape=round", False)),
        (
            CELLS,
            ("nucleus", "shaped like a kidney", True),
            ("nucleus_shape=unsegmented-indented", True),
        ),
        (CELLS, ("cytosol", "scant", True), ("nuclear_cytoplasmic_ratio=high", True)),
        (CELLS, ("", "vacuoles", False), ("cytoplasm_vacuole=no", True)),
        (CELLS, ("cytoplasm", "agranular", False), ("granularity=yes", True)),
        (CELLS, ("granule colour", "nil", True), ("granule_colour=nil", True)),
        (CELLS, ("granules", "nil", True), None),
        (CELLS, ("nucleus", "pink", True), None),
        (CELLS, ("nucleus", "vacuoles", True), None),
        (LINES, ("intersections", "2", True), ("intersections=2", True)),
        (LINES, ("strokes … meet", "twice", True), ("intersections=2", True)),
        (LINES, ("segments", "disjoint", True), ("intersections=0", True)),
        (BIRDS, ("bird … underneath", "snowy", True), ("underparts_color=white", True)),
        (BIRDS, ("tail … below", "white", True), ("under_tail_color=white", True)),
        (BIRDS, ("wings", "unspotted", True), ("wing_pattern=spotted", False)),
        (BIRDS, ("wings", "the colour of coal", True), ("wing_color=black", True)),
        (BIRDS, ("bird", "snow", True), None),
        (LINES, ("lines", "intersect", False), ("intersections=0", True)),
        (LINES, ("", "crossings", False), ("intersections=0", True)),
        (LINES, ("lines", "three", True), None),
        (SHAPES, ("spot", "crimson", True), ("spots=red", True)),
        (SHAPES, ("", "spot", False), ("spots=", True)),
        (ANIMALS, ("", "furry", False), ("furry=0", True)),
        (TUMOURS, ("type of the tumour", "two", True), ("type=2", True)),
        (TUMOURS, ("tumour", "2", True), None),
    ],
)
def test_lexicon_maps_assertion_to_claim(lexicon, assertion, expected):
    actual = lexicon.claims_by_assertion.get(assertion)
    assert (actual and (actual[0].name, actual[1])) == expected


def test_lexicon_prefers_schema_term_to_thesaurus():
    values = {"small": {}, "very small": {"synonyms": ["tiny"]}}
    lexicon = Lexicon(Schema(groups={"size": {"template": "It is {value}.", "values": values}}))
    assert lexicon.claims_by_assertion["", "little", True][0].value == "small"
    assert lexicon.claims_by_assertion["", "tiny", True][0].value == "very small"


@pytest.mark.parametrize(
    ("lexicon", "text", "subjects", "terms"),
    [
        (CELLS, "cytosol is light blue", {"cytosol": "cytosol"}, {"light": "light blue"}),
        (CELLS, "a red cell", {}, {}),
        (BIRDS, "white bellied", {"bellied": "belly"}, {"white": "white"}),
        (BIRDS, "back of its neck", {"back": "nape", "neck": "nape"}, {}),
        (LINES, "collided", {"collided": "lines … cross"}, {"collided": "cross"}),
    ],
)
def test_gazetteer_tags_longest_phrase_in_any_inflection(lexicon, text, subjects, terms):
    words = split_words(text)
    tags = dict(
        zip(words, Gazetteer(lexicon.build_gazetteer_entries()).tag_words(words), strict=True)
    )
    actual = {word: tag.subject - 1 for word, tag in tags.items() if tag.subject - 1 > OTHER_CLASS}
    assert actual == {word: lexicon.subject_classes[name] for word, name in subjects.items()}
    actual = {word: tag.term - 1 for word, tag in tags.items() if tag.term - 1 > OTHER_CLASS}
    assert actual == {word: lexicon.term_classes[name] for word, name in terms.items()}


@pytest.mark.parametrize("lexicon", [LINES, BIRDS])
def test_two_part_subject_is_labelled_on_second_part(lexicon):
    generator = SentenceGenerator(lexicon, ["lorem", "ipsum"], seed=0)
    pieces = [piece for _ in range(500) for piece in generator.generate_sentence()]
    assert not [p for p in pieces if "…" in getattr(p, "text", p)]
    linked = {
        s.text for p in pieces if isinstance(p, Mention) for s in p.linked_subjects if s.subject
    }
    assert linked & {"cross", "above", "below"}


@settings(max_examples=10, derandomize=True, deadline=None)
@given(schemas())
def test_generator_covers_every_concept_of_any_schema(schema):
    lexicon = Lexicon(schema)
    assert set(lexicon.entries) == set(schema.concepts)
    generator = SentenceGenerator(lexicon, ["lorem", "ipsum"], seed=0)
    pieces = [piece for _ in range(100) for piece in generator.generate_sentence()]
    assert {p.stance for p in pieces if isinstance(p, Mention) and p.term} >= set(Stance)
    assert not [p for p in pieces if isinstance(p, str) and (p.isupper() or set(p) & set("<>|()"))]


def test_generator_labels_hedges_uncertain_and_never_pads_with_terms():
    generator = SentenceGenerator(CELLS, ["lorem", "ipsum"], seed=0)
    sentences = [generator.generate_sentence() for _ in range(1500)]
    hedged = [s for s in sentences if {"might", "perhaps", "whether"}.intersection(s)]
    assert len(hedged) > 10
    for sentence in hedged:
        assert Stance.UNCERTAIN in {
            piece.stance for piece in sentence if isinstance(piece, Mention)
        }
    assert not any("fine" in sentence for sentence in sentences)


@pytest.mark.parametrize(
    ("statement", "judgment", "is_kept"),
    [
        ("The ground is lapis.", {"colour=blue": True}, True),
        ("The ground is not lapis.", {"colour=blue": False}, True),
        ("The ground is lapis.", {"colour=blue": False}, False),
        ("The ground looks pale blue.", {"colour=blue": True}, False),
        ("The ground may be lapis.", {"colour=blue": True}, False),
        ("The sky is lapis.", {"colour=blue": True}, False),
        ("The ground is lapis.", {"colour=blue": True, "colour=light blue": True}, False),
    ],
)
def test_select_pseudo_labels_prefers_schema_to_judge(statement, judgment, is_kept):
    claims = tuple((c, judgment[c.name]) for c in SCHEMA.concepts if c.name in judgment)
    assert [label.claims for label in select_pseudo_labels({statement: claims}, SHAPES)] == [
        claims
    ] * is_kept
