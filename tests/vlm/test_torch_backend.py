"""`InferenceConfig` records what the torch back end actually runs."""

from dataclasses import replace

import pytest
import torch

import langcbm
from langcbm.vlm import backbone as backbone_module
from langcbm.vlm import generate
from langcbm.vlm.backends import local
from langcbm.vlm.hardware import has_onednn
from langcbm.vlm.kernels import Int8Linear


@pytest.fixture(scope="module")
def vlm(tiny_bundle, tiny_examples, tmp_path_factory):
    path = tmp_path_factory.mktemp("ranges") / "ranges.safetensors"
    vlm = replace(langcbm.load(tiny_bundle).vlm, activation_ranges_path=path)
    vlm.save_activation_ranges([tiny_examples[0].image])
    return vlm


def is_quantized(backend):
    modules = backend.readout._backbone.model.modules()
    return any(isinstance(module, Int8Linear) for module in modules)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_int8_request_without_hardware_support_records_float_precision(vlm, monkeypatch, precision):
    monkeypatch.setattr(local, "has_int8", lambda: False)
    monkeypatch.setattr(local, "has_onednn", lambda: False)
    monkeypatch.setattr(backbone_module, "get_dtype", lambda: getattr(torch, precision))
    backend = local.TorchBackend(vlm, "one-pass-int8")
    assert (backend.config.readout, backend.config.precision) == ("one-pass", precision)
    assert not is_quantized(backend)


@pytest.mark.skipif(not has_onednn(), reason="the int8 kernels need an x86 CPU")
@pytest.mark.parametrize(("name", "expects_int8"), [("one-pass-int8", True), ("one-pass", False)])
def test_precision_is_int8_only_if_layers_are_quantized(vlm, monkeypatch, name, expects_int8):
    monkeypatch.setattr(local, "has_int8", lambda: True)
    backend = local.TorchBackend(vlm, name)
    assert (backend.config.precision == "int8") == is_quantized(backend) == expects_int8
    assert backend.config.device == "cpu"


def test_generate_runs_at_recorded_batch_size_within_memory_budget(vlm, monkeypatch):
    monkeypatch.setattr(generate, "get_memory_budget_bytes", lambda: 1)
    backend = local.TorchBackend(vlm, "generate")
    assert backend.config.readout == "generate"
    assert backend.config.batch_size == backend.readout.batch_size == 1
