import re
from html.parser import HTMLParser

import pytest

from langcbm.research.studies.report import write_study_report
from langcbm.research.studies.results import (
    InterventionStudyResult,
    ModelComparisonResult,
    StudyResultSet,
)
from tests.research.studies.sample_results import (
    build_curve,
    build_model_result,
    build_result_set,
    build_setup,
)

SPECIAL_NAMES = ['<script>alert("x")</script>', "_$\\frac$ & </svg><img src=//a>", "{{ 7 * 7 }} 赤"]


class ParsedReport(HTMLParser):
    """By section: the report's text, its table rows (`*` marks bold) and its plot text."""

    def __init__(self, results, directory):
        super().__init__()
        self.tags, self.links, self.open_tags = set(), [], []
        self.text, self.rows, self.plot_texts = {"": ""}, {}, {}
        self.section = ""
        write_study_report(results, directory / "new" / "report.html")
        self.source = (directory / "new" / "report.html").read_text(encoding="utf-8")
        self.feed(self.source)
        self.text = {name: " ".join(text.split()) for name, text in self.text.items()}

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.open_tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]
        if tag == "section":
            self.section = dict(attributes)["id"]
            self.text[self.section], self.rows[self.section], self.plot_texts[self.section] = (
                "",
                [],
                [],
            )
        elif tag == "tr":
            self.rows[self.section].append([])
        elif tag in ("th", "td"):
            self.rows[self.section][-1].append("")

    def handle_endtag(self, tag):
        assert self.open_tags.pop() == tag or tag == "head"
        if tag == "head":
            self.open_tags = ["html"]

    def handle_data(self, data):
        self.text[self.section] += data
        if {"th", "td"} & set(self.open_tags):
            self.rows[self.section][-1][-1] += "*" * (self.open_tags[-1] == "b") + data
        elif "text" in self.open_tags:
            self.plot_texts[self.section].append(data)


@pytest.fixture(scope="module")
def full_report(tmp_path_factory):
    return ParsedReport(build_result_set(SPECIAL_NAMES), tmp_path_factory.mktemp("report"))


def test_report_has_table_and_size_for_every_study(full_report):
    assert list(full_report.rows) == list(StudyResultSet.model_fields)
    for study, rows in full_report.rows.items():
        assert len(rows) > 2
        size = "at 192 pixels. Images: 6,169 training, 300 validation, 500 test. Seeds 0, 1."
        assert f"{SPECIAL_NAMES[-1]}, {size}" in full_report.text[study]
    assert "saw 3,200 images" in full_report.text["table1"]
    plotted = [study for study, texts in full_report.plot_texts.items() if texts]
    assert plotted == ["figure2", "figure3", "figure4", "figure5", "policies"]


def test_report_escapes_user_text_and_loads_no_resource(full_report):
    assert [cells[0] for cells in full_report.rows["table1"][1:4]] == SPECIAL_NAMES
    assert "".join(SPECIAL_NAMES).replace(" ", "") in "".join(
        full_report.plot_texts["figure2"]
    ).replace(" ", "")
    assert not full_report.tags & {"script", "img", "link", "iframe", "image"}
    assert all(link.startswith("#") for link in full_report.links)
    assert not re.search(r"url\((?!#)|@import", full_report.source)


def test_cells_show_standard_deviation_or_single_run_interval(tmp_path):
    rows = [
        build_model_result("LangCBM", 0.8, 0.9),
        build_model_result("CEM", 0.7),
        build_model_result("Black box", 0.95, 0.95, has_concepts=False),
    ]
    report = ParsedReport(
        StudyResultSet(table1=ModelComparisonResult(setup=build_setup(), rows=rows)), tmp_path
    )
    assert [cells[:4] for cells in report.rows["table1"][:4]] == [
        ["Model", "Concept macro-F1", "Concept accuracy", "Label accuracy"],
        ["LangCBM", "*85.0 ± 7.1", "*85.0 ± 7.1", "85.0 ± 7.1"],
        ["CEM", "70.0 (68.0–71.0)", "70.0 (68.0–71.0)", "70.0 (68.0–71.0)"],
        ["Black box", "–", "–", "*95.0 ± 0.0"],
    ]
    assert report.rows["table1"][5] == ["LangCBM", "2", "3,200", "–", "–", "1.5"]


def test_report_shows_metrics_of_reported_split(tmp_path):
    result = ModelComparisonResult(
        setup=build_setup(split="validation", test_images=0), rows=[build_model_result("CEM", 0.8)]
    )
    report = ParsedReport(StudyResultSet(table2=result), tmp_path)
    assert report.rows["table2"][1][1] == "40.0 (38.0–41.0)"
    assert "300 validation. Seeds 0, 1. Measured on the validation images" in report.text["table2"]


def test_each_study_table_shows_its_values(full_report):
    assert full_report.rows["prompts"][1][:2] == [f"{SPECIAL_NAMES[0]} chosen", "*45.2 ± 0.4"]
    assert full_report.rows["figure2"][0][1:5] == [f"{n} corrected" for n in (0, 1, 5, 11)]
    assert full_report.rows["figure2"][1][1:3] == ["*90.0 ± 0.3", "*92.0 ± 0.3"]
    assert full_report.rows["figure3"][1][1:] == ["1.6111", "1.0000", "2.6111"]
    assert full_report.rows["figure5"][0][-1] == "100% noise"
    assert full_report.rows["figure5"][1][-1] == "27.0 (25.0–28.0)"
    assert [cells[-1] for cells in full_report.rows["policies"][1:8]] == [
        *("Expert always right", "3.40", "2.40", "1.80", "0.80"),
        *("Expert 90% right", "–"),
    ]
    assert full_report.rows["leakage"][-1] == [
        f"{SPECIAL_NAMES[-1]} control",
        "9.76 ± 0.34",
        "60.00",
    ]


def test_weak_model_adds_zoomed_panel(full_report, tmp_path):
    curves = [build_curve("LangCBM", 0.98), build_curve("CEM", 0.97), build_curve("Zero-shot", 0.2)]
    report = ParsedReport(
        StudyResultSet(figure2=InterventionStudyResult(setup=build_setup(), traces=curves)),
        tmp_path,
    )
    assert "The leaders, close up" in report.plot_texts["figure2"]
    assert report.plot_texts["figure2"].count("CEM") == 1
    assert "The leaders, close up" not in full_report.plot_texts["figure2"]


def test_study_without_result_is_marked_missing(tmp_path):
    report = ParsedReport(StudyResultSet(), tmp_path)
    for study in StudyResultSet.model_fields:
        assert f"Missing: the study {study} has not been run." in report.text[study]
    assert not report.tags & {"table", "svg"}


def test_study_without_curves_has_no_plot(tmp_path):
    empty = InterventionStudyResult(setup=build_setup(), traces=[])
    assert "svg" not in ParsedReport(StudyResultSet(figure2=empty, policies=empty), tmp_path).tags


def test_report_is_deterministic_and_handles_one_group(tmp_path):
    results = StudyResultSet(
        figure4=InterventionStudyResult(
            setup=build_setup(), traces=[build_curve("SFT", 0.9, group_count=1)]
        )
    )
    first, second = ParsedReport(results, tmp_path), ParsedReport(results, tmp_path)
    assert first.source == second.source
    assert first.rows["figure4"][0] == ["Model", "0 corrected", "1 corrected", "Area"]
