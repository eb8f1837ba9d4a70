import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from langcbm import cli
from langcbm.errors import UnavailableError


def run_python(script):
    """Run `script` without the variables that would disable telemetry on LangCBM's behalf."""
    excluded_prefixes = ("CI", "PYTEST_", "MLFLOW_", "HF_", "ORT_", "DVC_")
    environment = {
        name: v for name, v in os.environ.items() if not name.startswith(excluded_prefixes)
    }
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)


def run_cli(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["langcbm", *map(str, arguments)])
    with pytest.raises(SystemExit) as raised:
        cli.main()
    return raised.value.code


def test_help_imports_no_heavy_library():
    command = [
        sys.executable,
        "-X",
        "importtime",
        Path(sys.executable).with_name("langcbm"),
        "--help",
    ]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "score" in process.stdout
    assert "typer" in imported
    assert not imported & {"torch", "mlflow", "numpy", "pydantic"}


def test_classify_works_without_the_extras(tiny_bundle):
    output = run_python(f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "mlflow", "sklearn", "pyarrow", "pandas", "onnx"]))
import langcbm
model = langcbm.load({str(tiny_bundle)!r})
print(model.classify(["The ground is blue. It has a bar. It has no spot."])[0].label)
try:
    model.predict(["cell.png"])
except langcbm.LangCBMError as error:
    print(error)
""")
    assert output.splitlines()[0] == "barred"
    assert "Install LangCBM with its `vlm` extra" in output


def test_import_disables_telemetry():
    output = run_python("""
import os, langcbm, datasets.config, dvc.analytics, huggingface_hub.constants
from mlflow.telemetry.utils import is_telemetry_disabled
print(huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY, is_telemetry_disabled())
print(not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, not dvc.analytics.is_enabled())
print(os.environ["ORT_DISABLE_TELEMETRY"] == "1")
""")
    assert output.split() == ["True"] * 5


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("init new --preset cells", "There is no preset 'cells'. Presets: "),
        ("upgrade", "is not a LangCBM project"),
        ("score . --model absent", r"absent is neither a model \w+ nor a URI"),
        ("score . --model .", r"is not a model \w+: it has no"),
        ("score absent --model MODEL", r"There is no file or \w+ absent\."),
        ("score . --model MODEL", r"There are no images in \."),
    ],
)
def test_user_error_prints_one_line_and_exits_with_2(
    command, message, tiny_bundle, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert run_cli(monkeypatch, *(tiny_bundle if w == "MODEL" else w for w in command.split())) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


@pytest.mark.parametrize(
    ("error", "code"), [(KeyError, 5), (EOFError, 5), (MemoryError, 5), (UnavailableError, 3)]
)
def test_crash_and_outage_have_distinct_exit_codes(error, code, monkeypatch, capsys):
    def raise_error(*_):
        raise error("the cause")

    monkeypatch.setattr("langcbm.deploy.batch.run.run_job", raise_error)
    monkeypatch.setattr("langcbm.deploy.server.api.serve_model", raise_error)
    for command in (["score", "."], ["serve"]):
        assert run_cli(monkeypatch, *command, "--model", "any") == code
        stderr = capsys.readouterr().err
        assert ("the cause" in stderr, "Traceback" in stderr) == (True, code == 5)


def test_bench_reports_timings_and_full_agreement(tiny_bundle, tiny_images, monkeypatch, capsys):
    assert run_cli(monkeypatch, "bench", "--model", tiny_bundle, tiny_images, "--limit", 20) == 0
    report = capsys.readouterr().out
    assert "Agreement: 100.0% of groups, 100.0% of labels" in report
    for heading in ("20 images", "Images a second", "One image alone", "Peak memory", "Floor"):
        assert heading in report
