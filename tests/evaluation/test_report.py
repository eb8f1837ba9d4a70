from mlflow.utils.validation import _validate_metric_name

from langcbm.evaluation.report import EvaluationReport
from langcbm.scoring.metrics import Estimate, Metrics

ESTIMATE = Estimate(value=2 / 3, low=0.5, high=0.75)


def build_metrics(*classes):
    return Metrics(
        images=30,
        concept_macro_f1=ESTIMATE,
        concept_accuracy=ESTIMATE,
        whole_vector_match=ESTIMATE,
        label_accuracy=ESTIMATE,
        balanced_accuracy=ESTIMATE,
        scored_share=ESTIMATE,
        scored_accuracy=ESTIMATE,
        f1_by_group={"cell_size": ESTIMATE},
        sensitivity_by_class=dict.fromkeys(classes, ESTIMATE),
        label_calibration_error=0.012345,
        concept_calibration_error=None,
    )


def test_to_metrics_has_all_metrics_of_selected_readout_and_headlines_of_others():
    by_readout = dict.fromkeys(["one-pass", "generate"], build_metrics("Basophil", "Monocyte"))
    metrics = EvaluationReport(
        readout="one-pass", validation=by_readout, test=by_readout
    ).to_metrics()
    assert metrics["test.concept_macro_f1"] == metrics["test.f1.cell_size"] == 0.6667
    assert metrics["test.concept_macro_f1.low"] == 0.5
    assert metrics["validation.sensitivity.Basophil.high"] == 0.75
    assert metrics["test.label_calibration_error"] == 0.0123
    assert metrics["test.images"] == 30
    assert metrics["test.scored_accuracy.count"] == 20
    assert "test.concept_calibration_error" not in metrics
    assert [name for name in metrics if name.startswith("generate.test.")] == [
        "generate.test.concept_macro_f1",
        "generate.test.label_accuracy",
        "generate.test.balanced_accuracy",
    ]


def test_to_metrics_escapes_class_names_to_distinct_valid_keys():
    names = ["A+", "A*", "A_", "A", "A.low", "../up", "a//b", "Größe", "≥5 µm", "x\n", ""]
    names += ["long" * 99, "long" * 98]
    metrics = EvaluationReport(
        readout="generate", validation={"generate": build_metrics(*names)}, test={}
    ).to_metrics()
    assert sum(".sensitivity." in name for name in metrics) == 3 * len(names)
    for name in metrics:
        _validate_metric_name(name)
        assert len(name) <= 250
        assert name.startswith("validation.")


def test_to_metrics_omits_version_1_zeros_of_undefined_metrics():
    zero = Estimate(value=0, low=0, high=0)
    names = ["scored_share", "scored_accuracy", "concept_macro_f1", "concept_accuracy"]
    stored = build_metrics("a").model_copy(update={**dict.fromkeys(names, zero), "f1_by_group": {}})
    metrics = EvaluationReport(
        readout="generate", validation={}, test={"generate": stored}
    ).to_metrics()
    assert (metrics["test.scored_share"], metrics["test.images"]) == (0, 30)
    absent = ("test.scored_accuracy", "test.concept", "test.whole", "test.balanced")
    assert not [name for name in metrics if name.startswith(absent)]
