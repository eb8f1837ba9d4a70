import pytest

from langcbm import LangCBMError
from langcbm.data.examples import Example
from langcbm.evaluation.card.subgroups import CardSettings, find_subgroup_columns


def create_examples(header, cells, patients=None):
    return [
        Example("row", "a.png", "", "x", "test", {}, patient, {header: cell} if cell else {})
        for cell, patient in zip(cells, patients or [None] * len(cells), strict=True)
    ]


def test_subgroups_merge_normalized_values_and_pool_rare_ones():
    cells = ["Band 10"] * 5 + ["Band 9"] * 4 + [" band  9", "1957-03-02", ""]
    examples = create_examples("Age band", cells)
    [subgroup_column] = find_subgroup_columns(["AGE_BAND", "age-band"], examples)

    assert list(subgroup_column.subgroup_names.values()) == [
        "Band 9",
        "Band 10",
        "(rarer values)",
        "(blank)",
    ]
    assert [subgroup_column.get_subgroup(e) for e in examples[-3:]] == [
        "Band 9",
        "(rarer values)",
        "(blank)",
    ]


def test_value_of_one_patient_is_pooled_regardless_of_image_count():
    examples = create_examples("Ref", ["Doe"] * 20 + ["none"] * 5, ["a"] * 20 + list("bcdef"))
    assert "Doe" not in find_subgroup_columns(["ref"], examples)[0].subgroup_names.values()


@pytest.mark.parametrize(
    "header", ["PatientID", "patient", "Patient name", "MRN", "PatientBirthDate"]
)
def test_identifying_column_is_rejected(header):
    with pytest.raises(LangCBMError, match="identifies people"):
        find_subgroup_columns([header], create_examples(header, ["Doe"] * 9))


@pytest.mark.parametrize("header", ["Site name", "Scanner ID", "PatientSex", "Birth country"])
def test_column_that_resembles_identifier_is_accepted(header):
    assert (
        find_subgroup_columns([header], create_examples(header, ["A"] * 9))[0].column_name == header
    )


@pytest.mark.parametrize("cells", [range(50), [*range(201)] * 5])
def test_continuous_column_is_rejected_without_showing_values(cells):
    with pytest.raises(LangCBMError, match="add a column of bands") as caught:
        find_subgroup_columns(
            ["weight"], create_examples("Weight", [f"{cell} kg" for cell in cells])
        )
    assert "kg" not in str(caught.value)


def test_card_settings_coerce_subgroups_to_tuple_of_strings():
    for value, expected in (("site", ("site",)), (None, ()), ([2020], ("2020",))):
        assert CardSettings(subgroups=value).subgroups == expected
