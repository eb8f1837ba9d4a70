"""The files in serving/ against the commands that they run. No container is built here."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer.main

from langcbm import cli
from langcbm.cli import exits
from langcbm.deploy.server.auth import TOKEN_VARIABLE
from langcbm.serialization import read_yaml
from langcbm.vlm.settings import VLM_API_KEY_VARIABLE, VlmServerSettings

ROOT = Path(__file__).parents[3]
SERVICES = read_yaml(ROOT / "serving/compose.yaml")["services"]
UNIT = dict(
    re.findall(r"^(\w+)=(.*)", (ROOT / "serving/systemd/langcbm-score@.service").read_text(), re.M)
)


def parse_options(group, arguments):
    """Parse `arguments` as the real command does. An unknown or missing option raises."""
    name, *options = arguments
    return group.commands[name].make_context(name, options).params


def test_compose_scorer_and_vlm_settings_agree():
    scorer, vlm = SERVICES["scorer"], SERVICES["vlm"]

    options = parse_options(typer.main.get_command(cli.app), scorer["command"])

    assert options["model"] == scorer["volumes"][0]["target"]
    assert f"--port={options['vlm_url'].removeprefix('http://vlm:')}" in vlm["command"]
    settings = {f"LANGCBM_VLM_{name.upper()}" for name in VlmServerSettings.model_fields}
    assert scorer["environment"].keys() - settings == {TOKEN_VARIABLE, VLM_API_KEY_VARIABLE}
    assert scorer["environment"]["LANGCBM_VLM_API_KEY"] == vlm["environment"]["VLLM_API_KEY"]
    assert f"--served-model-name={scorer['environment']['LANGCBM_VLM_MODEL']}" in vlm["command"]


def test_compose_mlflow_options_and_variables_exist():
    from mlflow import cli, environment_variables

    service = SERVICES["mlflow"]

    assert parse_options(cli.cli, service["command"])["app_name"] == "basic-auth"
    assert service["environment"].keys() <= vars(environment_variables).keys()


@pytest.mark.parametrize("service", SERVICES.values(), ids=SERVICES)
def test_compose_service_is_on_loopback_without_default_secret(service):
    secrets = [v for k, v in service["environment"].items() if re.search("KEY|PASSWORD|TOKEN", k)]

    assert all(port.startswith("127.0.0.1:") for port in service["ports"])
    assert secrets
    assert all(re.fullmatch(r"\$\{\w+:\?.*\}", secret) for secret in secrets)


def test_docker_context_includes_wheel_sources():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = settings["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {*wheel["packages"], *wheel["force-include"], settings["project"]["readme"]}

    assert {f"!{name}" for name in needed} <= set((ROOT / ".dockerignore").read_text().split())


def test_score_unit_command_parses_and_permanent_errors_are_not_retried():
    _, *arguments = shlex.split(UNIT["ExecStart"].removesuffix("$OPTIONS"))
    permanent_codes = set(map(int, UNIT["RestartPreventExitStatus"].split()))

    assert parse_options(typer.main.get_command(cli.app), arguments)["model"] == "${MODEL}"
    assert permanent_codes == {
        exits.EXIT_TOO_MANY_FAILURES,
        exits.EXIT_USER_ERROR,
        exits.EXIT_TOO_MANY_OOD,
        exits.EXIT_RETRYABLE_FAILURES,
    }
