"""Only the refusal of an old config speaks of what has been removed."""

import ast
import re
from pathlib import Path

import pytest
import typer

from prefixwall.cli.main import build_app
from testbed.environments import ROOT
from tests.commands import prefixwall

REMOVED = re.compile(
    r"quorum|(?<![a-z])vot(?:e|ing(?!_tenants))|ballot|electorate|shadow(?![_ -]trace)",
    re.IGNORECASE,
)
SOURCE = ROOT / "src" / "prefixwall"
# A label from which stored keys are derived. No message has it.
LABEL = "voter"


def commands(command, *path):
    yield " ".join(path)
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, *path, name)


@pytest.mark.parametrize("command", list(commands(typer.main.get_command(build_app()))))
def test_no_help_does(command):
    result = prefixwall(*command.split(), "--help")

    assert "Usage" in result.out
    assert REMOVED.findall(result.out) == []


def test_no_other_message_in_the_source_does():
    speaking = {
        file.relative_to(SOURCE)
        for file in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if node.value != LABEL and REMOVED.search(node.value) and "migrations" not in file.parts
    }

    assert speaking == {Path("config/reading.py")}


def test_no_page_and_no_deployment_file_does():
    deployed = (ROOT / "deploy").rglob("*")
    files = [*SOURCE.rglob("*.html"), *(f for f in deployed if f.is_file() and f.suffix != ".pyc")]

    assert [file for file in files if REMOVED.search(file.read_text())] == []
