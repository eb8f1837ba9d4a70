"""Infer concepts.yaml from a table, and report how each column was interpreted."""

import io
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq

from langcbm.concepts.schema import Group, Schema, ValueDefinition
from langcbm.data.column_roles import (
    MISSING_VALUE_MARKERS,
    detect_metadata_by_name,
    detect_metadata_by_values,
    infer_any_of_values,
    infer_yes_no_values,
    measure_label_leakage,
    tokenize_column_name,
)
from langcbm.data.rows import ColumnRoles
from langcbm.errors import LangCBMError, format_list
from langcbm.tables.normalization import (
    count_values,
    describe_near_duplicates,
    find_canonical_values,
    normalize_column_name,
    normalize_value,
    split_cell,
)
from langcbm.tables.sheet import Sheet

_PLURAL_PATTERN = re.compile(r"[^sui]s$")
_ADJECTIVE_PATTERN = re.compile(r"(ed|ic|ular|ous|ive|round)$")
_STOP_WORDS = ("has", "have", "is", "present", "presence", "of")
_MAX_LISTED_CLASSES = 200
_FILE_HEADER = """\
# Drafted from the table's columns. Each group is named after its column, and each value is spelt
# as in the cells. Reword the sentences freely. Delete a group to make its column metadata.
version: 1
groups:
"""


@dataclass(frozen=True, slots=True)
class InferredSchema:
    schema: Schema
    text: str
    report: list[str]


def infer_schema(sheet: Sheet, columns: ColumnRoles) -> InferredSchema:
    roles = {header: role for role, header in columns if header}
    groups: dict[str, Group] = {}
    decisions, warnings, text = [], [], _FILE_HEADER
    for header, column in sheet.columns.items():
        if header in roles:
            decisions.append(f"  {header}: the {roles[header]}")
            continue
        leakage = measure_label_leakage(column, sheet.columns[columns.label])
        leakage_note = leakage and f"gives away the label: alone it tells {leakage:.0%} of them"
        if reason := detect_metadata_by_name(header) or detect_metadata_by_values(column):
            suffix = f"; it {leakage_note}" if leakage_note else ""
            decisions.append(f"  {header}: metadata ({reason}{suffix})")
            continue
        group = groups[normalize_column_name(header)] = _infer_group(header, column)
        decisions.append(f"  {header}: {group.kind} concept ({format_list(group.values)})")
        if leakage_note:
            text += f"  # This column {leakage_note}.\n"
            warnings.append(
                f"Warning: `{header}` {leakage_note}. "
                "Keep its group only if one can see it in the image."
            )
        if missing_markers := [
            name for name in group.values if normalize_value(name) in MISSING_VALUE_MARKERS
        ]:
            warnings.append(
                f"Warning: `{header}` has the value {format_list(missing_markers)}. "
                "If that means not annotated, blank those cells and delete the value."
            )
        values = column
        if group.is_multi_label:
            values = [value for cell in column for value in split_cell(cell)]
        warnings += _format_duplicate_warnings(header, count_values(values))
        text += _format_group_yaml(normalize_column_name(header), group)

    report = [f"Columns of {sheet.filename}:", *decisions]
    if not groups:
        advice = (
            "LangCBM learns from concepts that one can see in each image. Add a column for each, "
            "such as `border` with the values regular and irregular."
        )
        raise LangCBMError(
            "\n".join([f"{sheet.filename} has no concept columns.", *report, advice])
        )
    schema = Schema.parse({"groups": groups}, f"{sheet.filename} spells one value in two ways")
    class_counts = count_values(sheet.columns[columns.label])
    classes = (f"{name} ({count:,})" for name, count in class_counts.most_common())
    report.append(f"Classes, with their row counts: {format_list(classes, _MAX_LISTED_CLASSES)}.")
    report += _format_duplicate_warnings(columns.label, class_counts)
    return InferredSchema(schema, text, report + warnings)


def _infer_group(header: str, cells: Sequence[str]) -> Group:
    """Infer a column's group: its kind and values from `cells`, its sentences from `header`."""
    phrase = " ".join(tokenize_column_name(header))
    is_plural = _PLURAL_PATTERN.search(phrase.split(" of ")[0])
    if yes_no_values := infer_yes_no_values(cells):
        sentences = zip(
            yes_no_values, _build_yes_no_sentences(tokenize_column_name(header)), strict=True
        )
        return Group(
            kind="yes-no", values={name: ValueDefinition(sentence=s) for name, s in sentences}
        )
    if values := infer_any_of_values(cells):
        template = f"The {phrase} {'include' if is_plural else 'includes'} {{value}}."
        return Group(
            kind="any-of",
            template=template,
            values={name: _define_value(name, template) for name in values},
            none=f"The image shows no {phrase}.",
        )
    template = f"The {phrase} {'are' if is_plural else 'is'} {{value}}."
    values = [name for _, name in sorted(find_canonical_values(cells).items())]
    return Group(template=template, values={name: _define_value(name, template) for name in values})


def _build_yes_no_sentences(words: list[str]) -> tuple[str, str]:
    content_words = list(words)
    for end in (0, -1):
        while len(content_words) > 1 and content_words[end] in _STOP_WORDS:
            content_words.pop(end)
    phrase = " ".join(content_words)
    if words[0] == "is" or (words[0] != "has" and _ADJECTIVE_PATTERN.search(phrase)):
        return f"It is {phrase}.", f"It is not {phrase}."
    return f"The image shows {phrase}.", f"The image shows no {phrase}."


def _define_value(name: str, template: str) -> ValueDefinition:
    """Give `name` an explicit sentence if it contains underscores or sentence punctuation."""
    word = " ".join(re.sub(r"[_;!?]|\.(?!\d)", " ", name).split()) or "uncertain"
    return (
        ValueDefinition(sentence=template.replace("{value}", word))
        if word != name
        else ValueDefinition()
    )


def _format_duplicate_warnings(header: str, row_counts: Mapping[str, int]) -> list[str]:
    return [
        f"Warning: in `{header}`, {finding}. If so, correct those cells."
        for finding in describe_near_duplicates(row_counts).values()
    ]


def _format_group_yaml(name: str, group: Group) -> str:
    content = {"kind": group.kind, **group.model_dump(exclude_defaults=True)}
    if all(value == ValueDefinition() for value in group.values.values()):
        content["values"] = CommentedSeq(group.values)
        content["values"].fa.set_flow_style()
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1000
    yaml.dump({name: content}, text)
    return textwrap.indent(text.getvalue(), "  ")
