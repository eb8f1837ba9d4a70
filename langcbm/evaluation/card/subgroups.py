"""The `card` section of params.yaml, and the subgroups that its metadata columns define.

Columns and values that could identify a person are rejected or pooled.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import ConfigDict, Field, field_validator

from langcbm.data.column_roles import ID_WORDS, PATIENT_WORDS, tokenize_column_name
from langcbm.data.examples import Example
from langcbm.errors import LangCBMError, format_list
from langcbm.evaluation.bootstrap import count_patients
from langcbm.serialization import StrictModel
from langcbm.tables.normalization import (
    find_canonical_values,
    normalize_column_name,
    normalize_value,
)

MIN_SUBGROUP_PATIENTS = 5
"""A value with fewer patients is not shown, since it could be an id or a date."""
_MAX_SUBGROUP_COUNT = 200
RARE_SUBGROUP_NAME, BLANK_SUBGROUP_NAME = "(rarer values)", "(blank)"

_SETTING_LOCATION = "params.yaml, `card.subgroups`"
_IDENTIFIER_PATTERN = re.compile(
    rf"({'|'.join(PATIENT_WORDS)})s?({'|'.join(sorted(ID_WORDS))}|name)?"
    r"|(first|last|full|family|sur)?name"
    r"|.*(birth(date|day)|dateofbirth|accession|address).*|(patient)?dob|ssn"
)


class CardSettings(StrictModel):
    """The `card` section of params.yaml."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    intended_use: str | None = Field(default=None, max_length=20_000)
    subgroups: tuple[str, ...] = ()

    @field_validator("subgroups", mode="before")
    @classmethod
    def _accept_one_name_or_none(cls, names: object) -> object:
        return [names] if isinstance(names, str) else names or ()


@dataclass(frozen=True)
class SubgroupColumn:
    """One column. `subgroup_names` maps each normalized value to its subgroup, in display order."""

    column_name: str
    subgroup_names: dict[str, str]

    def get_subgroup(self, example: Example) -> str:
        return self.subgroup_names[normalize_value(example.metadata.get(self.column_name, ""))]


def find_subgroup_columns(
    columns: Sequence[str], examples: Sequence[Example]
) -> list[SubgroupColumn]:
    """Match `columns` to metadata, ignoring case and spacing. `examples` covers all splits.

    Raises:
        LangCBMError: A column is missing, identifies people, or has no usable subgroups.
    """
    metadata_columns = dict.fromkeys(header for example in examples for header in example.metadata)
    headers = {normalize_column_name(header): header for header in metadata_columns}
    for name in columns:
        if _IDENTIFIER_PATTERN.fullmatch("".join(tokenize_column_name(name))):
            raise LangCBMError(
                f"{_SETTING_LOCATION}: `{name}` identifies people, so no card may show it."
            )
        if normalize_column_name(name) not in headers:
            raise LangCBMError(
                f"{_SETTING_LOCATION}: the data has no column `{name}` to make subgroups of. "
                "The image, label, split, patient, concepts and empty columns do not count. "
                f"Its other columns are: {format_list(metadata_columns, 60) or 'none'}."
            )
    return [
        _build_subgroup_column(headers[key], examples)
        for key in dict.fromkeys(map(normalize_column_name, columns))
    ]


def _build_subgroup_column(header: str, examples: Sequence[Example]) -> SubgroupColumn:
    examples_by_value = defaultdict(list)
    for example in examples:
        examples_by_value[normalize_value(example.metadata.get(header, ""))].append(example)
    canonical_values = find_canonical_values(
        example.metadata.get(header, "") for example in examples
    )
    frequent_keys = [
        key
        for key in canonical_values
        if count_patients(examples_by_value[key]) >= MIN_SUBGROUP_PATIENTS
    ]
    if not 0 < len(frequent_keys) <= _MAX_SUBGROUP_COUNT:
        raise LangCBMError(
            f"{_SETTING_LOCATION}: `{header}` has {len(frequent_keys):,} values that "
            f"{MIN_SUBGROUP_PATIENTS} or more patients share, and a card needs 1 to "
            f"{_MAX_SUBGROUP_COUNT}. For a measurement such as age, add a column of bands."
        )
    names = {key: canonical_values[key] for key in sorted(frequent_keys, key=_get_natural_sort_key)}
    names |= {key: RARE_SUBGROUP_NAME for key in canonical_values if key not in names}
    return SubgroupColumn(
        header, names | ({"": BLANK_SUBGROUP_NAME} if "" in examples_by_value else {})
    )


def _get_natural_sort_key(value: str) -> str:
    """Return a sort key that puts `5-9` before `10-14`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), value)
