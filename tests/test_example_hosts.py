"""A recipe or an example that is copied and run as it is must contact nobody."""

import re

import pytest

from testbed.environments import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = sorted(
    each for each in (ROOT / "deploy").rglob("*") if each.is_file() and each.suffix != ".pyc"
)
# The hosts of a URL, and a name before a port of the usual kind.
ADDRESS = re.compile(
    r"""\b[a-z][a-z+]*://(?:[^\s/@]*@)?([^\s/"'`#;)?]+)"""
    r"""|(?<![^\s="'])([A-Za-z][\w.-]*|[\d.]{7,}):(?:\d{4,5}|80|443|PORT)(?![\w.:-])"""
)
# An empty host is what a variable leaves. 0.0.0.0 is listened on.
HARMLESS = re.compile(r"|127(\.\d+){3}|\[::1]|localhost|0\.0\.0\.0|.+\.invalid|\.\.\.")
NO_EXAMPLES = {
    *("api.openai.com", "api.anthropic.com"),
    *("kubernetes.default.svc", "kubernetes.default.svc.cluster.local"),
    # It names the schema's dialect, and is not fetched.
    "json-schema.org",
}


def reachable_hosts(text):
    addresses = (each for found in ADDRESS.findall(text) for each in "".join(found).split(","))
    hosts = {re.sub(r":\w*$", "", each).removesuffix(".") for each in addresses if each != "..."}
    # A shell, Helm or printf fills these in.
    given = {host for host in hosts if not re.search(r"[${%]", host)}
    return {host for host in given - NO_EXAMPLES if not HARMLESS.fullmatch(host)}


def name_of(path):
    return str(path.relative_to(ROOT))


@pytest.mark.parametrize("recipe", RECIPES, ids=name_of)
def test_a_recipe_names_no_real_host(recipe):
    assert reachable_hosts(recipe.read_text()) == set()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_code_blocks_name_no_real_host(page):
    blocks = re.findall(r"^ *```.*?^ *```", page.read_text(), re.MULTILINE | re.DOTALL)

    assert reachable_hosts("\n".join(blocks)) == set()


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("curl https://llm.example.com/v1 http://10.0.0.5:80", {"llm.example.com", "10.0.0.5"}),
        ('"http://replica-1:8000" server a replica-2:8000', {"replica-1", "replica-2"}),
        ("postgresql://USER:PASSWORD@db.invalid:5432,TWO:5432/NAME", {"TWO"}),
        ("https://a.invalid.example.com A=HOST:PORT", {"a.invalid.example.com", "HOST"}),
        ("http://127.0.0.1:8000 'https://login.invalid#org' sqlite:///a.db http://$HOST", set()),
    ],
)
def test_the_hosts_that_count(text, hosts):
    assert reachable_hosts(text) == hosts
