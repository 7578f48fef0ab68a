"""Every grammar backend of vLLM, and its checks of tools, in a process without a server."""

import json
import subprocess
import sys

import pytest

from testbed.environments import ROOT
from testbed.sglang import model_folder


@pytest.fixture(scope="module")
def survey():
    command = [sys.executable, "-m", "testbed.vllm_backends", model_folder()]
    return json.loads(subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1])


@pytest.mark.xdist_group("grammar backends")
@pytest.mark.parametrize(("arm", "leaks"), [("stock", True), ("ours", False)])
def test_a_repeat_hits_and_another_scopes_guess_does_not(survey, arm, leaks):
    hits = survey[arm]["hits"]

    assert len(hits) >= 7
    assert hits == {name: [True, leaks] for name in hits}
    assert survey[arm]["guidance keeps a schema"] == leaks
