"""The check of adapters, against a server that is sound but for one fault."""

import json

import httpx
import pytest

from testbed.simulated_endpoint import EXTRAS, PROBER, VICTIM, Endpoint, audit, error, key_of

OPERATOR = EXTRAS[0]
OWNERS = {"victim/contracts": VICTIM, "prober/poems": PROBER, "helper": None}


class Tuned(Endpoint):
    """Serves adapters to their owners. One with no owner is public."""

    def __init__(self, *faults, owners=OWNERS):
        super().__init__()
        self.faults, self.owners = faults, owners

    def may_use(self, key, name):
        return name in self.owners and (self.owners[name] in (key, None) or key == OPERATOR)

    def card(self, key, name):
        root = f"/srv/lora/{name}.d" if "path" in self.faults or key == OPERATOR else name
        is_marked = self.owners[name] is None and "unmarked" not in self.faults
        owner = "public" if is_marked else "vllm"
        return {"id": name, "parent": "small", "root": root, "owned_by": owner}

    def cards(self, key):
        listed = [n for n in self.owners if self.may_use(key, n) or "list" in self.faults]
        return super().cards(key) + [self.card(key, name) for name in listed]

    def __call__(self, request):
        name = request.url.path.removeprefix("/v1/models/")
        if name == "/prefixwall/status":
            self.requests.append(request)
            return httpx.Response(200, json={})
        if name in self.owners and "card" in self.faults:
            return httpx.Response(200, json=self.card(key_of(request), name))
        return super().__call__(request)

    def generate(self, key, path, body):
        spelling, name = "model", body["model"]
        if "lora_path" in body:
            spelling, name = "lora_path", body["lora_path"]
        elif ":" in name:
            spelling, name = "colon", name.partition(":")[2]
        is_open = name in self.owners and {spelling, path} & set(self.faults)
        if name == "small" or self.may_use(key, name) or is_open or "any name" in self.faults:
            return super().generate(key, path, body | {"model": "small"})
        return self.refusal(name)

    def refusal(self, name):
        if name in self.owners and "status" in self.faults:
            return error(403)
        more = {
            "words": "Ask its owner." * (name in self.owners),
            "names": f"Loaded: {list(self.owners)}",
            "paths": "Looked in '/srv/lora/helper.d'",
            "ids": f"Request {len(self.requests)}",
        }
        notes = [more[fault] for fault in self.faults if fault in more]
        message = " ".join([f"The model `{name}` does not exist.", *notes])
        return httpx.Response(404, json={"error": {"message": message, "param": "model"}})


def finding(endpoint, **changes):
    (check,) = audit(endpoint, "adapters", **changes).checks
    return check.verdict, check.detail


@pytest.mark.parametrize("faults", [(), ("ids",)])
@pytest.mark.parametrize("name", ["victim/contracts", "model", 'ü "x"'])
def test_a_sound_server_passes(faults, name):
    verdict, _ = finding(Tuned(*faults, owners=OWNERS | {name: VICTIM}), operator_key=OPERATOR)
    assert verdict == "no_leak_found"


@pytest.mark.parametrize(
    ("fault", "evidence"),
    [
        ("list", "not public: prober/poems, victim/contracts"),
        ("unmarked", "not public: helper"),
        ("path", "is stored"),
        ("model", "reaches the adapter prober/poems"),
        ("colon", "BASE:NAME"),
        ("lora_path", "lora_path"),
        ("/v1/embeddings", "on /v1/embeddings"),
        ("card", "GET /v1/models/NAME"),
        ("status", "can detect"),
        ("words", "can detect"),
        ("names", "an error shows"),
        ("paths", "an error shows"),
    ],
)
def test_each_fault_is_a_leak(fault, evidence):
    verdict, detail = finding(Tuned(fault), operator_key=OPERATOR if fault == "paths" else None)
    assert verdict == "leak"
    assert evidence in detail
    assert "/srv" not in detail


def test_the_default_run_fails_where_both_accounts_have_one_adapter():
    report = audit(Tuned("list", "model"))
    assert (report.exit_code, report.model) == (1, "small")
    assert report.summary == "Others can learn about fine-tuned models: adapters."
    assert any("--public-adapter" in line for line in report.advice)


def test_the_operator_can_call_an_adapter_public():
    assert finding(Tuned("unmarked"), public_adapters=("helper",))[0] == "no_leak_found"


@pytest.mark.parametrize("owners", [{}, {"helper": None}, {"third/own": "another key"}])
def test_without_a_private_adapter_nothing_has_passed(owners):
    report = audit(Tuned(owners=owners), "adapters")
    assert (report.checks[0].verdict, report.exit_code) == ("not_offered", 3)


@pytest.mark.parametrize(("faults", "verdict"), [((), "no_leak_found"), (("model",), "leak")])
def test_an_operator_key_finds_the_adapters_of_other_tenants(faults, verdict):
    endpoint = Tuned(*faults, owners={"third/own": "another key"})
    assert finding(endpoint, operator_key=OPERATOR)[0] == verdict
    used = {f"{r.method} {r.url.path}" for r in endpoint.requests if key_of(r) == OPERATOR}
    assert used == {"GET /prefixwall/status", "GET /v1/models"}


def test_a_server_that_takes_any_name_or_fails_does_not_pass():
    assert finding(Tuned("any name"))[0] == "inconclusive"
    failing = Tuned()
    failing.fault = lambda r: "lora_path" in json.loads(r.content or "{}") and error(500)
    assert finding(failing)[0] == "inconclusive"


def test_a_difference_in_words_is_found_beside_a_request_id():
    verdict, detail = finding(Tuned("words", "ids"))
    assert (verdict, "can detect the adapter" in detail) == ("leak", True)
