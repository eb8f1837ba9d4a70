"""The manual's Python examples run, and its links and file paths resolve."""

import doctest
import re
import shutil
import sys
from pathlib import Path

import pytest
import transformers

import langcbm
from langcbm.data.examples import filter_by_split
from langcbm.data.targets import TargetSettings, verbalize_examples
from langcbm.pipeline.tracking.pyfunc import save_pyfunc
from langcbm.scoring.bundle import Bundle, Release
from tests.deploy.server.running import running
from tests.tiny import SCHEMA
from tests.training_runs import make_sft_config

ROOT = Path(__file__).parents[1]
MANUAL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ALL_PAGES = [
    *MANUAL_PAGES,
    ROOT / "CHANGELOG.md",
    ROOT / "data/README.md",
    ROOT / "benchmarks/paraphrases/README.md",
]

TINY_MODEL_NAMES = {
    '"models:/wbcatt@champion"': '"model"',
    '"LY_106354.jpg"': '"cell.jpg"',
    '"nucleus_shape": "segmented-bilobed"': '"bar": "yes"',
    '"nucleus_shape": "unsegmented-indented"': '"bar": "yes"',
    '"nuclear_cytoplasmic_ratio": "low"': '"colour": "blue"',
}
"""Maps the examples' model URI, file names and concepts to those of the tiny model."""

REQUIRED_FIXTURES = {
    "mlflow.pyfunc.load_model": "pyfunc_model",
    "httpx.Client": "http_server",
    "load_judge": "judge_params",
}
"""An example that contains the key also needs the fixture."""

SERVER_URL = "http://127.0.0.1:8080"
CODE_FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")
SOURCE_PATH = re.compile(r"(?<![\w/.])(?:langcbm|tests|benchmarks)/[\w/]*(?:\.py|/)(?![\w.-])")


def format_page_name(page):
    return str(page.relative_to(ROOT))


def collect_python_examples():
    for page in MANUAL_PAGES:
        text = page.read_text()
        for match in CODE_FENCE.finditer(text):
            language, source = match.groups()
            if language in ("python", "py", "pycon"):
                line_number = text.count("\n", 0, match.start()) + 1
                # A transcript's outputs come from the real model, so only its statements are used.
                source = doctest.script_from_examples(source) if ">>>" in source else source
                yield pytest.param(source, id=f"{format_page_name(page)}:{line_number}")


def read_prose(page):
    return CODE_FENCE.sub("", page.read_text())


def collect_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in collect_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.fixture
def example_variables(tiny_bundle, tiny_bases, tiny_examples, tmp_path, monkeypatch):
    """Create the files that the examples open, and return the variables that their text assumes."""
    monkeypatch.chdir(tmp_path)
    test_examples = filter_by_split(tiny_examples, "test")[:8]
    shutil.copytree(tiny_bundle, "model")
    shutil.copy(test_examples[0].image, "cell.jpg")
    return {
        "schema": SCHEMA,
        "config": make_sft_config(tiny_bases["smolvlm"]),
        "examples": tiny_examples,
        "targets": verbalize_examples(tiny_examples, SCHEMA, TargetSettings(epochs=1)),
        "test_examples": test_examples,
        "images": [example.image for example in test_examples],
        "annotations": [example.annotation for example in test_examples],
        "labels": [example.label for example in test_examples],
    }


@pytest.fixture
def pyfunc_model(tiny_bundle, tmp_path, monkeypatch):
    # MLflow adds the pyfunc's copy of the package to sys.path.
    monkeypatch.setattr(sys, "path", list(sys.path))
    bundle = Bundle.open(tiny_bundle)
    release = Release(name="tiny", content_hash=bundle.manifest.content_hash)
    save_pyfunc(bundle, release, tmp_path / "pyfunc")
    return {'"model"': '"pyfunc"'}


@pytest.fixture
def http_server(tiny_bundle, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with running(tiny_bundle) as server:
        yield {SERVER_URL: str(server.client.base_url)}


@pytest.fixture
def judge_params(tiny_bases, tmp_path):
    """Write a params.yaml whose judge is an untrained NLI classifier."""
    base_directory = tiny_bases["smolvlm"]
    config = transformers.AutoConfig.from_pretrained(base_directory).text_config
    config.id2label = {0: "contradiction", 1: "entailment"}
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    model.save_pretrained(tmp_path / "judge")
    transformers.AutoTokenizer.from_pretrained(base_directory).save_pretrained(tmp_path / "judge")
    (tmp_path / "params.yaml").write_text(f"judge: {{model: {tmp_path / 'judge'}}}\n")
    return {}


def verify_backend_example(variables):
    model = langcbm.load("model")
    description = SCHEMA.format_description(variables["annotations"][0])
    model.backend = variables["CallbackBackend"](lambda image: description)
    assert model.predict(["cell.jpg"])[0].description == description


@pytest.mark.parametrize("source", list(collect_python_examples()))
def test_python_example_runs_on_tiny_model(source, example_variables, request):
    replacements = dict(TINY_MODEL_NAMES)
    for text, fixture_name in REQUIRED_FIXTURES.items():
        if text in source:
            replacements |= request.getfixturevalue(fixture_name)
    for documented, replacement in replacements.items():
        source = source.replace(documented, replacement)

    exec(source, example_variables)

    # An unreadable image is a `failed` prediction and not an exception.
    if cell := example_variables.get("cell"):
        assert (cell["status"] if isinstance(cell, dict) else cell.status) != "failed"
    if "results" in example_variables:
        assert "failed" not in example_variables["results"]["status"].tolist()
    if "CallbackBackend" in example_variables:
        verify_backend_example(example_variables)


def test_collect_python_examples_finds_every_python_fence():
    fence_count = sum(page.read_text().count("```py") for page in MANUAL_PAGES)
    assert len(list(collect_python_examples())) == fence_count > 0


@pytest.mark.parametrize("page", ALL_PAGES, ids=format_page_name)
def test_relative_links_and_anchors_resolve(page):
    assert find_broken_links(page) == []


def test_find_broken_links_reports_missing_file_and_anchor(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `a` b\n[1](#the-a-b) [2](page.md#c) [3](other.md)\n```sh\n# c\n```\n")
    assert find_broken_links(page) == ["page.md#c", "other.md"]


@pytest.mark.parametrize("page", ALL_PAGES, ids=format_page_name)
def test_source_paths_exist(page):
    paths = SOURCE_PATH.findall(page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_readme_links_to_every_manual_page():
    readme, *pages = MANUAL_PAGES
    text = readme.read_text()
    assert [page.name for page in pages if f"](docs/{page.name})" not in text] == []
