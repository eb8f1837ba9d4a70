"""Tiny models shared by the whole run. Heavy imports wait until a test needs one."""

import gc
from pathlib import Path

import pytest
from hypothesis import settings

# Importing the package switches telemetry off, so it comes before any library that has some.
from langcbm.runtime import configure_garbage_collector

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Start the longest file first, so that no worker is left running it alone at the end."""
    items.sort(key=lambda item: item.path.name != "test_end_to_end.py")


def pytest_collection_finish():
    """Freeze the imported objects, so that no garbage collection traverses them again."""
    gc.freeze()
    configure_garbage_collector()


@pytest.fixture(scope="session")
def tiny_bases(tmp_path_factory):
    from tests import tiny

    return {
        name: tiny.make_base_model(name, tmp_path_factory.mktemp(name))
        for name in tiny.CHAT_TEMPLATES
    }


@pytest.fixture(params=["smolvlm", "llava"])
def tiny_base(request, tiny_bases):
    """A directory with an untrained model of each architecture."""
    return tiny_bases[request.param]


@pytest.fixture(scope="session")
def tiny_examples(tmp_path_factory):
    from tests import tiny

    return tiny.make_examples(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def tiny_images(tiny_examples):
    """The directory of test images."""
    return Path(tiny_examples[-1].image).parent


@pytest.fixture(scope="session")
def tiny_bundle(tiny_bases, tiny_examples, tmp_path_factory):
    """A trained model directory that passes the gate. Copy it before changing it."""
    from tests import training_runs

    work_directory = tmp_path_factory.mktemp("trained")
    config = training_runs.make_sft_config(tiny_bases["smolvlm"])
    adapter = training_runs.train_tiny_adapter(config, tiny_examples, work_directory)
    return training_runs.export_tiny_model(config, adapter, tiny_examples, work_directory / "model")


@pytest.fixture(scope="module")
def force_float32():
    """Hide the processor's bfloat16 support, for tests whose expected values depend on rounding."""
    import torch

    from langcbm.vlm.hardware import get_dtype

    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": False, "amx_bf16": False}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
        get_dtype.cache_clear()
        yield
    get_dtype.cache_clear()
