import pytest

from langcbm.bottleneck.judge.hypotheses import NEGATIVE_CONTROL
from langcbm.bottleneck.judge.judge import open_judge, read_judgments, write_judgments
from langcbm.bottleneck.judge.settings import JudgeSettings
from langcbm.errors import LangCBMError

NO_MODEL = JudgeSettings(model="no-such-directory")


def get_claims_by_name(claims):
    return {concept.name: is_affirmed for concept, is_affirmed in claims}


@pytest.mark.parametrize(
    ("statement", "entailed_hypotheses", "expected"),
    [
        (
            "A bar lies on navy.",
            {"Ground is navy.", "It has a bar."},
            {"colour=blue": True, "bar=yes": True},
        ),
        (
            "Its spot is red, not yellow.",
            {"It has a red spot.", "It does not have a yellow spot."},
            {"spots=red": True, "spots=yellow": False},
        ),
        (
            "I see light blue.",
            {"Ground is light blue.", "Ground is blue."},
            {"colour=light blue": True},
        ),
        ("A bar, and no bar, on navy.", {"It has a bar.", "It has no bar.", "Ground is navy."}, {}),
        ("A red spot and no spot.", {"It has a red spot.", "It has no spot."}, {}),
        ("Blue and not blue.", {"Ground is blue.", "Ground is not blue."}, {}),
        ("Say yes to a bar.", {"It has a bar.", NEGATIVE_CONTROL.text}, {}),
    ],
)
def test_match_statements_selects_consistent_claims(
    server, schema, statement, entailed_hypotheses, expected
):
    server.entailed_hypotheses = entailed_hypotheses
    assert (
        get_claims_by_name(
            open_judge(server.build_settings(), schema).match_statements([statement])[statement]
        )
        == expected
    )


def test_judge_scores_each_statement_once_across_restarts(server, schema, tmp_path):
    server.entailed_hypotheses = {"It has a bar."}
    judge = open_judge(server.build_settings(), schema)
    first = judge.match_statements(["The bar is wide.", "bar  is WIDE", "It may rain."])
    judge.match_statements(["This bar is wide!"])
    pairs = [
        (r["text"], r["hypothesis"]) for r in server.requests if r["text"] != NEGATIVE_CONTROL.text
    ]
    assert len(pairs) == len(set(pairs))
    assert [get_claims_by_name(claims) for claims in first.values()] == [{"bar=yes": True}] * 2 + [
        {}
    ]

    write_judgments(judge.judgments, tmp_path / "verdicts.json")
    resumed = open_judge(NO_MODEL, schema, read_judgments(tmp_path / "verdicts.json", schema))
    assert resumed.match_statements(list(first)) == first
    assert resumed.judgments == judge.judgments


def test_judge_loads_model_lazily(schema):
    judge = open_judge(NO_MODEL, schema)
    for concept in schema.concepts:
        assert judge.match_statements([concept.sentence]) == {concept.sentence: ((concept, True),)}
    unmatchable = ["", "...", "It may have a bar.", "Is it blue?", "blue " * 100, "a\x00bar"]
    assert judge.match_statements(unmatchable) == dict.fromkeys(unmatchable, ())
    with pytest.raises(LangCBMError, match=r"judge\.model is 'no-such-directory'"):
        judge.match_statements(["The bar is wide."])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 2, "verdicts": {}}', "version"),
        ('{"version": 1, "verdicts": {"x": {"size=big": true}}}', "size=big"),
        ('{"version": 1, "verd', "Cannot read"),
    ],
)
def test_read_judgments_rejects_invalid_file(schema, tmp_path, content, message):
    (tmp_path / "verdicts.json").write_text(content)
    with pytest.raises(LangCBMError, match=message):
        read_judgments(tmp_path / "verdicts.json", schema)


@pytest.mark.parametrize(
    "invalid_settings",
    [{"revision": "main"}, {"url": "localhost:8000"}, {"url": "http://me:secret@host/v1"}],
)
def test_invalid_settings_are_rejected_without_leaking_credentials(invalid_settings):
    with pytest.raises(LangCBMError, match=next(iter(invalid_settings))) as error:
        JudgeSettings.parse({"model": "a/b", **invalid_settings}, "params.yaml")
    assert "secret" not in str(error.value)
