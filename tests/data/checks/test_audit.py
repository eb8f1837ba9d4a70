from dataclasses import replace
from pathlib import Path

from PIL import Image

from langcbm.data.checks.audit import (
    CheckSettings,
    OracleAccuracy,
    check_oracle_accuracy,
    run_checks,
    write_audit_report,
)
from langcbm.data.checks.balance import (
    HELD_OUT_COVERAGE_RULE,
    PREVALENCE_SHIFT_RULE,
    check_balance,
    count_prevalence,
)
from langcbm.data.checks.integrity import (
    ANNOTATED_SPLITS_RULE,
    CONSISTENT_CONCEPTS_RULE,
    CONSISTENT_LABELS_RULE,
    DISTINCT_CLASS_NAMES_RULE,
    IMAGE_LEAKAGE_RULE,
    MIN_CLASS_COUNT_RULE,
    PATIENT_LEAKAGE_RULE,
    READABLE_IMAGES_RULE,
    TEST_SPLIT_RULE,
    TRAINING_COVERAGE_RULE,
)
from langcbm.data.checks.targets import RANDOM_ORDER_RULE, ROUND_TRIP_RULE
from langcbm.data.targets import SftTargetSettings, Target, TargetSettings, verbalize_examples
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.training.label_ceiling import (
    measure_oracle_accuracy,
)


def run_audit(schema, examples, extra_targets=()):
    targets = [*verbalize_examples(examples, schema, TargetSettings(epochs=2)), *extra_targets]
    return run_checks(
        schema,
        examples,
        targets,
        CheckSettings(),
        fixed_order=False,
        oracle_accuracy=measure_oracle_accuracy(schema, examples),
    )


def get_findings(result, outcome):
    return {check.rule.title: check.findings for check in result.filter_checks(outcome)}


def test_valid_data_passes_every_check(schema, examples):
    assert {check.outcome for check in run_audit(schema, examples).checks} == {"passed"}


def test_report_counts_targets_in_schema_order(schema, examples, tmp_path):
    sft = SftTargetSettings.from_params("sft", PACKAGE_DATA_DIRECTORY / "params.yaml")
    targets = verbalize_examples(examples, schema, TargetSettings(epochs=8), sft)
    arguments = schema, examples, targets, CheckSettings()
    assert RANDOM_ORDER_RULE.title in get_findings(
        run_checks(*arguments, fixed_order=False), "failed"
    )

    audit = run_checks(
        *arguments, fixed_order=False, schema_order_fraction=sft.schema_order_fraction
    )
    write_audit_report(audit, [], tmp_path / "report.html")
    count = audit.ordering.schema_order_count
    assert not audit.filter_checks("failed")
    assert (
        f"{count.observed} of {count.trials} targets are in the schema's order"
        in (tmp_path / "report.html").read_text()
    )


def test_leakage_findings_name_both_rows_and_omit_patient_id(schema, examples):
    examples[50] = replace(examples[50], pixel_hash="3")
    examples[4] = replace(examples[4], pixel_hash="5")
    examples[40] = replace(examples[40], patient="MRN-0")
    examples[1] = replace(examples[1], patient=None)
    examples[59] = replace(examples[59], patient=None)
    assert get_findings(run_audit(schema, examples), "failed") == {
        IMAGE_LEAKAGE_RULE.title: (
            "row 3 (3.png) in train: the same picture as row 50 (50.png) in test",
            "row 50 (50.png) in test: the same picture as row 3 (3.png) in train",
        ),
        PATIENT_LEAKAGE_RULE.title: (
            "row 0 (0.png) in train: the same patient as row 40 (40.png) in validation",
            "row 40 (40.png) in validation: the same patient as row 0 (0.png) in train",
        ),
    }


def test_unreadable_images_are_reported_with_reason(schema, examples):
    Path("1.png").unlink()
    Path("2.png").unlink()
    Path("50.png").write_text("not an image")
    for row in (2, 3, 50):
        examples[row] = replace(examples[row], pixel_hash=None)
    assert get_findings(run_audit(schema, examples), "failed") == {
        READABLE_IMAGES_RULE.title: (
            "row 1 (1.png): the file is gone",
            "row 2 (2.png): No such file or directory",
            "row 3 (3.png): unreadable when the data was prepared; run `dvc repro --force prepare`",
            "row 50 (50.png): not a JPEG, PNG, TIFF, BMP, WebP or DICOM image",
        )
    }


def test_class_without_training_image_fails(schema, examples):
    examples[55] = replace(examples[55], label="Sick")
    assert get_findings(run_audit(schema, examples), "failed") == {
        TRAINING_COVERAGE_RULE.title: ("row 55 (55.png): no training image is of 'Sick'",)
    }


def test_single_class_fails(schema, examples):
    assert get_findings(run_audit(schema, examples[::2]), "failed") == {
        MIN_CLASS_COUNT_RULE.title: ("every training image is of 'well'",)
    }


def test_empty_train_or_validation_fails_and_empty_test_warns(schema, examples):
    assert get_findings(run_audit(schema, []), "failed") == {
        ANNOTATED_SPLITS_RULE.title: ("train has no rows", "validation has no rows")
    }
    unannotated = examples[:36] + [replace(example, annotation={}) for example in examples[36:48]]
    result = run_audit(schema, unannotated)
    assert get_findings(result, "failed") == {
        ANNOTATED_SPLITS_RULE.title: ("no row of the validation split has a concept",)
    }
    assert get_findings(result, "warning")[TEST_SPLIT_RULE.title] == ("test has no rows",)


def test_round_trip_check_reports_mismatched_targets(schema, examples):
    invalid_targets = [
        Target("row 0", 2, "It is large. It is unmarked."),
        Target("row 2", 2, "It is small."),
        Target("row 4", 2, "It is small. It has dots. It sings."),
        Target("row 6", 2, "It is small. It is large. It is unmarked."),
        Target("row 99", 0, "It is small."),
    ]
    assert sorted(
        get_findings(run_audit(schema, examples, invalid_targets), "failed")[ROUND_TRIP_RULE.title]
    ) == [
        "row 0 (0.png): size is 'small' but reads as 'large'",
        "row 2 (2.png): marks is ('dots', 'rods') but reads as unknown",
        "row 4 (4.png): no concept matches 'It sings.'",
        "row 6 (6.png): the target contradicts itself on size",
        "row 99: has a target, but is not a prepared row",
    ]


def test_rare_and_missing_values_only_warn(schema, examples):
    examples[3:48] = [
        replace(e, annotation={"size": e.annotation["size"]}) if n % 3 == 2 else e
        for n, e in enumerate(examples[3:48])
    ]
    result = run_audit(schema, examples)
    assert get_findings(result, "failed") == {}
    assert get_findings(result, "warning") == {
        "Every class and value has 5 or more training images": ("marks = rods: 1 in train",),
        HELD_OUT_COVERAGE_RULE.title: ("marks = rods: none in validation",),
    }
    marks = result.prevalences[2]
    assert marks.annotated_counts == {"train": 25, "validation": 8, "test": 12}
    assert marks.compute_fraction("(none of these)", "train") == 12 / 25


def test_prevalence_shift_warns_only_if_large_and_significant(schema, examples):
    def find_shifts(repeat_count, extra_sick_count):
        rows = examples * repeat_count + [replace(examples[49], annotation={})] * extra_sick_count
        checks = check_balance(count_prevalence(schema, rows), min_examples=5)
        return next(check.findings for check in checks if check.rule is PREVALENCE_SHIFT_RULE)

    assert find_shifts(1, 12) == ()
    assert find_shifts(1000, 1100) == ()
    assert find_shifts(10, 120) == (
        "label = sick: 50.0% of train (180 of 360), 75.0% of test (180 of 240)",
        "label = well: 50.0% of train (180 of 360), 25.0% of test (60 of 240)",
    )


def test_oracle_accuracy_uses_validation_split_only(schema, examples):
    examples[36] = replace(examples[36], label="sick")
    examples[48:] = [replace(example, label="other") for example in examples[48:]]
    expected = OracleAccuracy(12, 11, 5, (1 + 6 / 7) / 2, {"sick": 7, "well": 5})
    assert measure_oracle_accuracy(schema, examples) == expected


def test_oracle_accuracy_warns_on_uninformative_concepts(schema, examples):
    unrelated = [replace(e, annotation={"marks": e.annotation["marks"]}) for e in examples]
    check = check_oracle_accuracy(measure_oracle_accuracy(schema, unrelated))
    assert check.outcome == "warning"
    assert "for 6 of 12 validation images" in check.findings[0]


def test_conflicting_duplicate_images_report_both_rows(schema, examples):
    duplicates = [
        replace(examples[0], id="row 60", label="sick"),
        replace(examples[1], id="row 61", image="2.png", annotation={"size": "small"}),
        replace(examples[2], id="row 62", annotation={"size": "small"}),  # a blank is no conflict
    ]
    assert get_findings(run_audit(schema, examples + duplicates), "warning") == {
        CONSISTENT_LABELS_RULE.title: (
            "row 60 (0.png): label is 'sick', but 'well' in row 0 (0.png)",
        ),
        CONSISTENT_CONCEPTS_RULE.title: (
            "row 61 (2.png): size is 'small', but 'large' in row 1 (1.png)",
        ),
    }


def test_misspelled_class_is_reported_with_row_ids(schema, examples):
    examples[1] = replace(examples[1], label="sick.")
    assert get_findings(run_audit(schema, examples), "warning")[
        DISTINCT_CLASS_NAMES_RULE.title
    ] == ("row 1: 'sick.' (1) may be a misspelling of 'sick' (29)",)


def test_hashed_image_rejected_by_decoder_is_reported(schema, examples):
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save("4.png")
    (finding,) = get_findings(run_audit(schema, examples), "failed")[READABLE_IMAGES_RULE.title]
    assert finding.startswith("row 4 (4.png)")
    assert "transparent" in finding
