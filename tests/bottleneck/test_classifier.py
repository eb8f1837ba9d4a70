import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from langcbm.bottleneck.classifier import Classifier, encode_concept_features, get_feature_names
from langcbm.training.classifier import ClassifierSettings, export_classifier, fit_classifier
from tests.strategies import annotations, schemas
from tests.tiny import SCHEMA


@settings(max_examples=25)
@given(st.data(), schemas(), st.integers(2, 4))
def test_onnx_classifier_matches_scikit_learn(data, schema, class_count):
    rows = data.draw(st.lists(annotations(schema), min_size=12, max_size=12))
    labels = [["007", "None", "grün", "a b"][index % class_count] for index in range(12)]
    fitted = fit_classifier(rows, labels, schema, ClassifierSettings())
    graph = Classifier(export_classifier(fitted, schema))
    features = encode_concept_features(rows, graph.feature_names)
    assert graph.classes == list(fitted.classes_)
    np.testing.assert_allclose(
        graph.predict_probabilities(features), fitted.predict_proba(features), atol=1e-5
    )


def test_encode_concept_features_distinguishes_unknown_from_no():
    names = get_feature_names(SCHEMA)
    unknown, no = encode_concept_features([{}, {"bar": "no"}], names)
    assert not unknown.any()
    assert [name for name, is_set in zip(names, no, strict=True) if is_set] == ["bar=no"]


def test_exported_graphs_do_not_depend_on_hash_seed():
    script = """
import hashlib
from langcbm.bottleneck.extractor_graph import export_extractor
from langcbm.concepts.schema import Schema
from langcbm.training.classifier import ClassifierSettings, export_classifier, fit_classifier
schema = Schema(groups={"g": {"template": "It has a {value}.", "values": ["x", "y"]}})
fitted = fit_classifier([{"g": "x"}, {"g": "y"}], ["a", "b"], schema, ClassifierSettings())
print(hashlib.sha256(export_classifier(fitted, schema) + export_extractor(schema)).hexdigest())
"""
    hashes = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "124"
    }
    assert len(hashes) == 1


@pytest.mark.parametrize(("fit_on", "label"), [("corrected", "rare"), ("predicted", "common")])
def test_fit_on_corrected_learns_value_that_vlm_never_predicts(fit_on, label):
    concept_labels = [{"bar": "yes"}] * 20 + [{"bar": "no"}] * 60 + [{}]
    labels = ["rare"] * 20 + ["common"] * 61
    settings = ClassifierSettings(fit_on=fit_on)
    fitted = fit_classifier([{"bar": "no"}] * 81, labels, SCHEMA, settings, concept_labels)
    features = encode_concept_features([{"bar": "yes"}, {"bar": "no"}], get_feature_names(SCHEMA))
    assert list(fitted.predict(features)) == [label, "common"]


def test_fit_with_identical_corrections_keeps_coefficients():
    rows, labels = [{"bar": "yes"}, {"bar": "no"}] * 5, ["a", "b"] * 5
    uncorrected, corrected = (
        fit_classifier(rows, labels, SCHEMA, ClassifierSettings(), concept_labels)
        for concept_labels in (None, rows)
    )
    np.testing.assert_allclose(corrected.coef_, uncorrected.coef_, atol=1e-3)
