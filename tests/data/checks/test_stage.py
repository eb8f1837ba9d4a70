import json
import re
import runpy
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from langcbm.data.examples import UNLABELLED, write_examples
from langcbm.data.targets import TargetSettings, verbalize_examples, write_targets
from langcbm.errors import LangCBMError
from langcbm.pipeline import paths

SCRIPT = Path(__file__).parents[3] / "pipelines/validate.py"
REPORT, PASSED = paths.CHECKS / "report.html", paths.CHECKS / "passed"


def run_validate(
    schema,
    examples,
    *,
    target_order="random",
    configured_order="random",
    min_examples=5,
    notes=(),
    c=1,
):
    write_examples(examples, paths.EXAMPLES)
    write_targets(
        verbalize_examples(examples, schema, TargetSettings(order=target_order, epochs=1)),
        paths.TARGETS,
    )
    (paths.PREPARED / "notes.json").write_text(json.dumps(notes))
    paths.PARAMS.write_text(
        f"checks: {{min_examples: {min_examples}}}\n"
        f"targets: {{order: {configured_order}, epochs: 1}}\n"
        f"describe: {{readouts: [generate]}}\nclassifier: {{c: {c}}}\nabstention: {{}}\n"
        "gate: {}\nsft: {layout: sentences}\n"
    )
    runpy.run_path(str(SCRIPT), run_name="__main__")
    return REPORT.read_text(encoding="utf-8")


def test_report_is_deterministic_and_self_contained(schema, examples, capfd, monkeypatch):
    calls = []
    monkeypatch.setattr(socket.socket, "connect", lambda *call: calls.append(call))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *call: calls.append(call))
    html = run_validate(schema, examples, notes=["Dropped row 7."])
    assert capfd.readouterr() == (f"The data passed its checks. Full report: {REPORT}\n", "")
    assert calls == []
    assert html.index("ready for training") < html.index("Dropped row 7.")
    assert "<b>100.0%</b> accuracy" in html
    assert not re.search(r"https?:|src=|href=|url\(|@import|<script", html)
    assert run_validate(schema, examples, notes=["Dropped row 7."]) == html


def test_warning_is_printed_and_leaves_marker_unchanged(schema, examples, capsys):
    run_validate(schema, examples)
    marker = PASSED.read_bytes()
    run_validate(schema, examples, min_examples=13)
    assert PASSED.read_bytes() == marker
    assert "- marks = rods: 12 in train" in capsys.readouterr().out


def test_failure_names_check_rows_and_report_and_removes_marker(schema, examples):
    run_validate(schema, examples)
    examples[50] = replace(examples[50], patient="MRN-0")
    with pytest.raises(LangCBMError) as error:
        run_validate(schema, examples)
    assert "no patient is in two splits" in str(error.value)
    assert "row 50 (50.png) in test" in str(error.value)
    assert str(REPORT) in str(error.value)
    assert not PASSED.exists()
    assert "Training is stopped: 1 check failed" in REPORT.read_text()
    assert "MRN" not in REPORT.read_text() + str(error.value)


def test_fixed_order_passes_only_if_configured(schema, examples):
    with pytest.raises(LangCBMError, match="random order"):
        run_validate(schema, examples, target_order="fixed")
    assert "fixed order was asked for" in run_validate(
        schema, examples, target_order="fixed", configured_order="fixed"
    )


def test_empty_table_still_writes_report(schema, examples):
    with pytest.raises(LangCBMError, match="train has no rows"):
        run_validate(schema, [])
    assert "Not measured" in REPORT.read_text()


def test_report_escapes_user_text(schema, examples):
    rows = [replace(example, label=f"<i>{example.label}") for example in examples]
    html = run_validate(schema, rows, min_examples=99, notes=["<i>note"])
    assert "<i>" not in html
    assert "&lt;i&gt;sick" in html
    assert "&lt;i&gt;note" in html


def test_invalid_settings_of_later_stage_fail_validation(schema, examples):
    with pytest.raises(LangCBMError, match=r"section `classifier`: c: .* than 0 \(got -1\)"):
        run_validate(schema, examples, c=-1)


def test_report_shows_count_with_every_percentage(schema, examples):
    html = run_validate(schema, examples)
    assert "accuracy (12 of 12)" in html
    assert "balanced accuracy (2 classes; the smallest has 6)" in html
    assert "commonest class (6 of 12)" in html
    assert '50.0%</span><span class="quiet">18 of 36<' in html
    assert re.search(r'\d\.\d\d<br><small class="quiet">\d+/\d+<', html)


def test_report_omits_undefined_metrics(schema, examples):
    examples[0] = replace(examples[0], label="rare")
    examples[1] = replace(examples[1], label=UNLABELLED)
    examples[48:] = [replace(e, annotation={"size": e.annotation["size"]}) for e in examples[48:]]
    html = run_validate(schema, examples)
    assert html.count(">not annotated<") == 3  # each value of `marks`, in test
    assert "0 of 0" not in html
    assert "</b> balanced accuracy" not in html
    assert "validation has no annotated image of rare" in html
    assert "Images: 36 train" in html
    assert "-1 blank" not in html


def test_report_omits_accuracy_if_validation_has_one_class(schema, examples):
    rows = [e for e in examples if e.split != "validation" or e.label == "sick"]
    assert "</b> accuracy" not in run_validate(schema, rows)
