from dataclasses import replace
from pathlib import Path

import pytest

import langcbm
from langcbm import LangCBMError
from langcbm.data.examples import filter_by_split, read_examples, write_examples
from langcbm.pipeline import paths
from langcbm.pipeline.tracking.promotion import promote_version
from tests.evaluation.card.reading import plain


def get_description(client, version):
    return plain(client.get_model_version("cells", str(version)).description)


def test_version_worse_than_champion_cannot_be_loaded_or_promoted(client, register_version, capsys):
    promote_version("cells", register_version(0.875).version)
    worse = register_version(0.75)

    assert "Label accuracy is 75.00%, below the champion's 87.50%" in worse.gate_failures[0]
    assert client.get_registered_model("cells").aliases == {"candidate": 1, "champion": 1}
    assert "## Failed the quality gate" in get_description(client, 2)
    assert "same 48 validation images. The champion trained on none" in get_description(client, 2)
    assert "only this version got right: 0. Only the champion: 6." in get_description(client, 2)
    assert "Running the champion" not in capsys.readouterr().out

    client.set_model_version_tag("cells", "2", "gate", "passed")
    assert register_version(0.75) == worse
    with pytest.raises(LangCBMError, match="cells/2 failed its quality gate"):
        promote_version("cells", 2)
    client.set_registered_model_alias("cells", "champion", "2")
    with pytest.raises(LangCBMError, match="cells/2 failed its quality gate"):
        langcbm.load("models:/cells@champion")


def test_champion_margin_passes_slightly_worse_version(register_version):
    promote_version("cells", register_version(0.875).version)

    assert register_version(0.75, margin=0.125).gate_failures == ()


def test_changed_margin_gates_same_content_again(client, register_version, capsys):
    promote_version("cells", register_version(0.875).version)
    failed = register_version(0.75)
    capsys.readouterr()

    passed = register_version(0.75, margin=0.125)
    assert (passed.version, passed.gate_failures) == (3, ())
    assert passed.content_hash == failed.content_hash
    assert "judged again with gate.champion_margin=0.125. Version 2" in capsys.readouterr().out
    assert client.get_registered_model("cells").aliases["candidate"] == 3
    assert "margin of 5.00%" in register_version(0.75, margin=0.05).gate_failures[0]

    # A margin that gives an existing gate result adds no version.
    assert register_version(0.75) == failed
    capsys.readouterr()
    assert register_version(0.75, margin=0.2) == passed
    output = capsys.readouterr().out
    assert "reached against version 1 with gate.champion_margin=0.125.\n" in output

    promote_version("cells", 3)
    assert register_version(0.75, margin=0.01) == passed
    capsys.readouterr()
    assert register_version(0.875).version == 1
    assert "reached with no champion. The champion has changed" in capsys.readouterr().out


def test_champion_that_failed_gate_is_not_compared(client, register_version):
    register_version(0.9, threshold_failures=("Too low.",))
    client.set_registered_model_alias("cells", "champion", "1")

    assert register_version(0.7).gate_failures == ()


def test_comparison_runs_champion_on_new_images_and_excludes_its_training_images(
    client, register_version, capsys
):
    promote_version("cells", register_version(0.1).version)
    examples = read_examples(paths.EXAMPLES)
    train, test = filter_by_split(examples, "train"), filter_by_split(examples, "test")

    def validate_on(*validation_examples):
        write_examples(
            [*train[1:], *(replace(e, split="validation") for e in validation_examples)],
            paths.EXAMPLES,
        )

    # The last two would be errors of the new version, and training images of the champion.
    leaked = [replace(train[0], patient=None), replace(test[9], patient=train[5].patient)]
    validate_on(*test[:6], *leaked)
    assert register_version(0.75).gate_failures == ()
    assert "Running the champion on 6 validation images" in capsys.readouterr().out
    assert "or patient: 2 more" in get_description(client, 2)
    assert "|Label accuracy|100.0%|100.0%|+0.0|no clear change|" in get_description(client, 2)

    validate_on(*leaked)
    with pytest.raises(LangCBMError, match=r"Cannot compare.*every validation image"):
        register_version(0.8)
    validate_on(replace(test[0], image="gone.png"))
    with pytest.raises(LangCBMError, match=r"Cannot compare with the champion.*gone\.png"):
        register_version(0.8)

    next(
        Path("mlflow").glob(f"*/{client.get_model_version('cells', '1').run_id}/**/cases.json")
    ).unlink()
    validate_on(*test[:6], *leaked)
    assert "75.00%, below the champion's 100.00%" in register_version(0.76).gate_failures[0]
    assert "not known whether the champion trained on any" in get_description(client, 3)
