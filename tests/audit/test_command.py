"""The command as a user runs it, against a simulated endpoint on a real socket."""

import json
import signal
import socket
import subprocess
import sys
import threading
from html.parser import HTMLParser

import httpx
import pytest

from prefixwall.cli.main import main
from testbed.counting_endpoint import Counting
from testbed.loopback import listening
from testbed.simulated_endpoint import EXTRAS, PROBER, VICTIM, Endpoint, by_key, error, pooled

# The simulated latencies do not reach a real socket, so the counts decide.
SMALL = ("--only", "chat", "--samples", "12", "--alpha", "0.0003", "--prompt-tokens", "64")
HOSTILE = "<script>alert(1)</script> [bold]x[/] \x1b[2J {{7*7}}"


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setenv("PREFIXWALL_VICTIM_KEY", VICTIM)
    monkeypatch.setenv("PREFIXWALL_PROBER_KEY", PROBER)
    monkeypatch.setenv("COLUMNS", "200")

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["prefixwall", "audit", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capsys.readouterr()
        assert "sk-" not in out + err
        return ending.value.code, out, err

    return command


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in {"src", "href"}]

    def handle_data(self, data):
        self.text += data


def test_json_alone_goes_to_stdout(run):
    with listening(Endpoint(pooled)) as url:
        code, out, err = run(f"{url}/v1/", *SMALL, "--json")
    result = json.loads(out)
    assert (code, result["verdict"], result["url"]) == (1, "leak", url)
    assert result["routes"][0]["levels"][1]["name"] == "other_tenant"
    assert "the audit takes 643 requests" in err


def test_extra_keys_come_from_the_environment(run, monkeypatch, tmp_path):
    monkeypatch.setenv("PREFIXWALL_EXTRA_KEYS", " ".join(EXTRAS))
    with listening(Counting(4)) as url:
        flags = ("--only", "pooled-guess", "--report", tmp_path / "a.html")
        code, out, _ = run(url, *flags, *SMALL[2:])
    assert code == 1
    for text in (out, Page(tmp_path / "a.html").text):
        assert "A leak takes 3 accounts" in text
        assert "The server shares what several accounts have sent" in text


def test_the_page_is_self_contained_and_server_text_stays_text(run, tmp_path):
    def fault(request):
        if request.url.path == "/openapi.json":
            return httpx.Response(200, json={"paths": {HOSTILE: {"post": {}}}})
        return error(500, HOSTILE + PROBER) if request.url.path == "/metrics" else None

    with listening(Endpoint(by_key, fault=fault, models=[HOSTILE])) as url:
        code, out, _ = run(url, *SMALL, "--only", "metrics", "--report", tmp_path / "a.html")
    page, shown = Page(tmp_path / "a.html"), HOSTILE.replace("\x1b", "?")
    assert code == 3
    assert shown in out
    assert "\x1b" not in out
    assert page.text.count(shown) >= 3
    assert "script" not in page.tags
    assert "sk-" not in page.text
    assert "img" in page.tags
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert all(part in page.text for part in ("What to change", "p-value", "Kolmogorov-Smirnov"))


def telling(pages):
    def fault(request):
        return request.url.path in pages and httpx.Response(200, json=pages[request.url.path])

    return Endpoint(pooled, fault=fault)


def test_every_form_of_the_report_says_what_was_audited(run, monkeypatch, tmp_path):
    monkeypatch.setenv("PREFIXWALL_AUDIT_OPERATOR_KEY", "sk-operator")
    told = {"engine": "sglang", "engine_version": HOSTILE, "policy": "isolate"}
    told |= {"config_sha256": "ab" * 32, "accepted_risks": ["batch_scale", "sk-operator"]}
    shown = told | {
        "engine_version": HOSTILE.replace("\x1b", "?"),
        "accepted_risks": ["batch_scale", "[key]"],
    }
    with listening(telling({"/prefixwall/status": told})) as url:
        _, out, _ = run(url, *SMALL, "--report", tmp_path / "a.html")
        assert json.loads(run(url, *SMALL, "--json")[1])["server"] == shown
    page = Page(tmp_path / "a.html")
    for value in (shown | {"accepted_risks": "batch_scale, [key]"}).values():
        assert value in out
        assert value in page.text
    assert "script" not in page.tags


@pytest.mark.parametrize(
    ("owner", "version", "told"),
    [
        ("vllm", "1.2", "Engine: vllm\nVersion: 1.2"),
        ("vllm", ["odd"], "Engine: vllm\nVersion: not told"),
        (["odd"], "1.2", "Engine: not told\nVersion: not told"),
    ],
)
def test_tenants_alone_learn_less_of_the_server(run, monkeypatch, owner, version, told):
    monkeypatch.setenv("PREFIXWALL_OPERATOR_KEY", "sk-for-another-server")
    models = {"data": [{"id": "small", "owned_by": owner}]}
    pages = {"/v1/models": models, "/version": {"version": version}}
    with listening(telling(pages | {"/prefixwall/sharing": {"policy": "open"}})) as url:
        _, out, _ = run(url, *SMALL)
    assert f"{told}\nPolicy: open\nConfig (SHA-256): not told\nAccepted risks: not told" in out


def test_a_refused_operator_key_is_a_usage_error(run):
    with listening(Endpoint()) as url:
        code, _, err = run(url, *SMALL, "--operator-key", "sk-wrong")
    assert code == 2
    assert "no status to the operator key" in err


@pytest.mark.parametrize(
    ("stuck_at", "code", "found"), [("/metrics", 1, ["leak"]), ("/v1/models", 3, [])]
)
def test_sigterm_gives_a_partial_report(tmp_path, stuck_at, code, found):
    reached, ended = threading.Event(), threading.Event()

    def fault(request):
        if request.url.path == stuck_at:
            reached.set()
            ended.wait(120)

    with listening(Endpoint(pooled, fault=fault)) as url:
        flags = [url, *SMALL, "--only", "metrics", "--json", "--report", tmp_path / "a.html"]
        flags += ["--victim-key", VICTIM, "--prober-key", PROBER]
        command = [sys.executable, "-c", "from prefixwall.cli.main import main; main()", "audit"]
        with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE) as process:
            assert reached.wait(120)
            process.send_signal(signal.SIGTERM)
            result = json.load(process.stdout)
        ended.set()
    assert process.returncode == code
    assert [check["verdict"] for check in result["routes"]] == found
    assert "the audit was interrupted" in Page(tmp_path / "a.html").text


def test_a_connection_cut_in_mid_reply(run):
    cut = httpx.Response(200, content=b'{"da', headers={"content-length": "99"})
    with listening(lambda request: cut) as url:
        code, out, _ = run(url)
    assert code == 3
    assert "the reply broke off" in out


@pytest.mark.parametrize(
    ("listens", "message"), [(True, "within 0.2 s"), (False, "cannot connect")]
)
def test_a_silent_or_absent_server(run, tmp_path, listens, message):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        code, out, _ = run(url, "--timeout", "0.2", "--report", tmp_path / "a.html")
    assert code == 3
    assert message in out
    assert message in Page(tmp_path / "a.html").text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["127.0.0.1:{port}"], "must look like"),
        (["http://127.0.0.1:port"], "must look like"),
        (["http://me:sk-password@127.0.0.1:{port}"], "no password"),
        (["http://127.0.0.1:{port}", "--only", "chats"], "--only takes completions"),
        (["http://127.0.0.1:{port}", "--only", "pooled-guess"], "--extra-key"),
        (["http://127.0.0.1:{port}", "--report", "{tmp}/missing/a.html"], "Cannot write"),
    ],
)
def test_bad_input_exits_2_before_any_request(run, tmp_path, arguments, message):
    endpoint = Endpoint()
    with listening(endpoint) as url:
        code, _, err = run(*(a.format(port=httpx.URL(url).port, tmp=tmp_path) for a in arguments))
    assert (code, endpoint.requests) == (2, [])
    assert message in err


def test_the_audit_needs_no_engine():
    script = (
        "import sys, prefixwall.audit.runner;"
        "import prefixwall.audit.reports.page, prefixwall.audit.reports.terminal;"
        "print({'torch', 'vllm'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
