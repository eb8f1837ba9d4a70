from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example
from langcbm.research.baselines.outputs import suggest_label
from langcbm.research.studies.comparisons import measure_run

SCHEMA = Schema(groups={"size": {"template": "It is {value}.", "values": ["small", "large"]}})


def test_measure_run_without_concepts_or_threshold_has_only_label_metrics():
    examples = [Example(size, "", "", size, "test", {"size": size}) for size in ("small", "large")]
    predictions = [suggest_label("small", 0.99)] * 2
    metrics = measure_run(SCHEMA, examples, predictions, has_concepts=False)

    assert predictions[0].status == "review"
    assert metrics.label_accuracy.value == 0.5
    assert (metrics.concept_macro_f1, metrics.concept_accuracy) == (None, None)
    assert (metrics.scored_share, metrics.scored_accuracy) == (None, None)
