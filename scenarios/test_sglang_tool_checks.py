"""SGLang's memoized checks of tools, and its stop patterns, in a process without a server."""

import json
import os
import subprocess

from testbed import sglang

# Prints who gets the same object as the first call: the same scope, and another.
_SURVEY = """
import json, pkgutil, re
from types import SimpleNamespace
from sglang.srt.managers.req import Req
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from prefixwall.engines import grammars
from prefixwall.engines.sglang.grammars import HOOKS
from prefixwall.engines.sglang.identities import Identities

CALLS = {
    "function_call.response_template_structural_tag._endings": [("tool",)],
    "function_call.glm4_moe_detector._glm_cached_string_exclude": ["rule", ("tool",)],
    "constrained.inkling2_grammar.json_response_grammar": ['{"const": 1}'],
}

def stop_pattern(scope):
    params = SimpleNamespace(stop_strs=[], stop_regex_strs=["sec[r]et"])
    request = SimpleNamespace(
        sampling_params=params, prefixwall=Identities(scope), tail_str=lambda _: ""
    )
    stock, used = re._compile, []
    re._compile = lambda *args: used.append(stock(*args)) or used[-1]
    Req._check_str_based_finish(request)
    re._compile = stock
    return used[0]

def survey():
    results = [[stop_pattern(scope) for scope in "aab"]]
    for name, args in CALLS.items():
        function = pkgutil.resolve_name(f"sglang.srt.{name}")
        results.append([grammars.call_in(scope, function, *args) for scope in "aab"])
    return [[again is first, other is first] for first, again, other in results]

stock = survey()
for name, hook in HOOKS.items():
    HookRegistry.register(f"sglang.srt.{name}", hook, HookType.AROUND)
HookRegistry.apply_hooks()
grammars.install()
print(json.dumps([stock, survey()]))
"""


def test_another_scope_hits_on_stock_and_not_with_our_hooks():
    command = [sglang.environment().program("python"), "-c", _SURVEY]

    output = subprocess.check_output(command, env=os.environ | sglang.ENV, text=True)

    assert json.loads(output.splitlines()[-1]) == [[[True, True]] * 4, [[True, False]] * 4]
