"""LoRA, speculative decoding and hybrid layouts, on real kernels with tiny random weights.

For each feature, stock vLLM runs first and is stopped. It shows the leak and the right outputs.
"""

import json
import time
from typing import NamedTuple

import pytest

from prefixwall.config.publications import Publication
from prefixwall.lab.local_server import serve_command
from prefixwall.lab.managed_server import ManagedServer
from testbed.gateways import wait_for
from testbed.servers import BLOCK, fresh_text, fresh_tokens, running
from testbed.warm_start import WarmProcess
from tests.commands import prefixwall

pytestmark = pytest.mark.engine("own")

FLAGS = (
    *("--dtype=float32", "--max-model-len=1024", f"--block-size={BLOCK}", "--enforce-eager"),
    *("--num-gpu-blocks-override=1000", "--max-num-seqs=16", "--enable-prefix-caching"),
    "--served-model-name=base",
)
LENGTH = 6
FEATURES = ("lora", "ngram", "eagle", "sliding-window", "convolution", "delta-net", "fine-hashes")
# Their state is kept only where a prompt ended or where two prompts parted.
HYBRIDS = FEATURES[3:]


class Feature(NamedTuple):
    name: str
    model: str
    flags: list

    @property
    def full_hit(self):
        """EAGLE's state at a token depends on the next one, so vLLM drops a hit's last block."""
        return LENGTH - (self.name == "eagle")

    def start(self, folder, protected):
        admin = ManagedServer(folder, 60)
        flags = [*FLAGS, *self.flags]
        command = serve_command(self.model, flags, admin.config if protected else None)
        asked_for = "first" if self.name == "lora" else "base"
        return running(command, admin, asked_for, start_process=WarmProcess)


@pytest.fixture(scope="module", params=FEATURES)
def feature(request, tmp_path_factory, servers):
    # Here, so that collecting the scenarios does not import torch.
    from testbed import tiny_models

    servers.stop()
    folder, config, flags = tmp_path_factory.mktemp("weights"), tiny_models.full_attention(), []
    match request.param:
        case "lora":
            names = enumerate(["first", "second"])
            adapters = [f"{n}={tiny_models.write_adapter(folder / n, seed)}" for seed, n in names]
            flags = ["--enable-lora", "--max-loras=2", "--lora-modules", *adapters]
        case "ngram":
            flags = speculation(method="ngram", prompt_lookup_min=1, prompt_lookup_max=3)
        case "eagle":
            flags = speculation(method="eagle", model=tiny_models.write_eagle_head(folder / "head"))
        case "sliding-window":
            config = tiny_models.sliding_window()
        case "convolution":
            config = tiny_models.convolution()
        case "delta-net":
            config, flags = tiny_models.delta_net(), ["--dtype=bfloat16"]
        case "fine-hashes":
            config = tiny_models.convolution()
            flags = [f"--block-size={2 * BLOCK}", f"--prefix-match-unit={BLOCK}"]
    return Feature(request.param, tiny_models.write_model(folder / "model", config), flags)


def speculation(**settings):
    return ["--speculative-config", json.dumps({"num_speculative_tokens": 3, **settings})]


class Reply(NamedTuple):
    hit: int
    tokens: list
    logprobs: list


def reply(server, key, prompt, **fields):
    fields = {"max_tokens": BLOCK + 8, "temperature": 0, "ignore_eos": True, **fields}
    body = server.post(
        "/v1/completions", key, prompt=prompt, return_token_ids=True, logprobs=0, **fields
    )
    answer = body.raise_for_status().json()
    (choice,), details = answer["choices"], answer["usage"]["prompt_tokens_details"] or {}
    hit = details.get("cached_tokens", 0) // BLOCK
    return Reply(hit, choice["token_ids"], choice["logprobs"]["token_logprobs"])


def is_same_output(one, other):
    return one.tokens == other.tokens and one.logprobs == pytest.approx(other.logprobs, abs=0.02)


def repeat_then_guess(server):
    (owner, prober), secret = server.tenants(2), fresh_tokens(LENGTH)
    return [server.hit(key, secret) for key in (owner, owner, prober)]


def second_turn_then_guess(server):
    """The prompt's last block is completed by the answer."""
    (owner, prober), prompt = server.tenants(2), fresh_tokens(LENGTH - 1, extra=BLOCK - 8)
    second_turn = prompt + reply(server, owner, prompt, max_tokens=16).tokens
    return [server.hit(key, second_turn) for key in (owner, prober)]


class Stock(NamedTuple):
    guess: list
    second_turn: list
    prompt: list
    # By model, each computed with nothing cached.
    outputs: dict
    # To the same prompt with another first block.
    other_output: Reply


@pytest.fixture(scope="module")
def stock(feature, tmp_path_factory):
    with feature.start(tmp_path_factory.mktemp("stock"), protected=False) as server:
        prompt = fresh_tokens(LENGTH)
        models = [each["id"] for each in server.request("GET", "/v1/models").json()["data"]]
        outputs = {model: reply(server, "any", prompt, model=model) for model in models}
        other = reply(server, "any", fresh_tokens(1, extra=0) + prompt[BLOCK:])
        guesses = repeat_then_guess(server), second_turn_then_guess(server)
        return Stock(*guesses, prompt, outputs, other)


@pytest.fixture(scope="module")
def protected(feature, stock, tmp_path_factory):
    with feature.start(tmp_path_factory.mktemp("protected"), protected=True) as server:
        yield server
        assert server.admin.metric("prefixwall_errors_total") == 0


@pytest.fixture
def server(protected):
    protected.admin.start_afresh(
        policy="isolate", share="preamble", publish=[], cache_hold=None, public_adapters=["*"]
    )
    return protected


def test_stock_vllm_leaks_to_a_right_guess(feature, stock):
    assert stock.guess == [0, feature.full_hit, feature.full_hit]
    assert stock.second_turn[1] >= stock.second_turn[0] > 0


def test_the_owner_hits_as_on_stock_and_a_right_guess_does_not(feature, stock, server):
    assert repeat_then_guess(server) == [0, feature.full_hit, 0]
    assert second_turn_then_guess(server) == [stock.second_turn[0], 0]


def publish(server, *prompts):
    """Through the config, whose change is in force only once the prompts are cached."""
    files = [server.admin.config.with_name(f"public-{n}.json") for n in range(len(prompts))]
    for file, prompt in zip(files, prompts, strict=True):
        file.write_text(json.dumps({"model": server.model, "prompt": prompt}))
    server.admin.configure(publish=[file.name for file in files])


@pytest.mark.parametrize("shared", ["published", "lent"])
def test_outputs_from_own_and_shared_blocks_equal_stocks(feature, stock, server, shared):
    owner, *others = server.tenants(3)
    wanted = stock.outputs[server.model]
    if shared == "lent":
        server.admin.configure(policy="selective", share="prompt")

    replies = [reply(server, owner, stock.prompt) for _ in range(2)]
    if shared == "published":
        publish(server, stock.prompt)
        # On a CPU, even stock's outputs under EAGLE change if a prefill joins the batch.
        wait_for(lambda: server.admin.metric("prefixwall_pinned_blocks"))
    replies += [reply(server, key, stock.prompt) for key in others]

    assert [each.hit for each in replies] == [0, *[feature.full_hit] * 3]
    assert wanted.hit == 0
    assert all(is_same_output(each, wanted) for each in replies)
    assert not is_same_output(stock.other_output, wanted), "a wrong block would go unnoticed"
    if feature.name in ("ngram", "eagle"):
        drafted, accepted = (
            server.admin.metric(f"vllm:spec_decode_num_{kind}_tokens_total")
            for kind in ("draft", "accepted")
        )
        assert 0 < accepted < drafted


def test_a_published_prefix_is_shared_and_what_follows_it_is_not(feature, server):
    public, secret = fresh_tokens(LENGTH, extra=0), fresh_tokens(2)
    publish(server, [*public, 100])

    hits = [server.hit(key, public + secret) for key in server.tenants(3)]

    assert hits == [feature.full_hit] * 3


def test_outputs_equal_stocks_from_blocks_that_a_flood_has_left(feature, stock, server):
    (quiet, loud, newcomer), wanted = server.tenants(3), stock.outputs[server.model]
    pinned = fresh_tokens(LENGTH)
    publish(server, pinned)
    wait_for(lambda: server.admin.metric("prefixwall_pinned_blocks"))
    reply(server, quiet, stock.prompt)

    def flood():
        prompts = [fresh_tokens(25) for _ in range(96)]
        server.post("/v1/completions", loud, prompt=prompts, max_tokens=2).raise_for_status()

    flood()
    assert server.hit(newcomer, pinned, model="base") == feature.full_hit
    again = reply(server, quiet, stock.prompt)
    assert (again.hit, is_same_output(again, wanted)) == (feature.full_hit, True)

    server.admin.configure(cache_hold="0s")
    flood()
    assert server.hit(newcomer, pinned, model="base") == feature.full_hit
    again = reply(server, quiet, stock.prompt)
    assert (again.hit, is_same_output(again, wanted)) == (0, True)
    assert server.admin.metric("prefixwall_pool_failed") == 0


def test_forgetting_one_tenant_changes_nothing_for_another(feature, stock, server):
    leaving, staying = server.tenants(2)
    for key in (leaving, staying):
        reply(server, key, stock.prompt)

    name, config = server.admin.name_of(leaving), server.admin.config
    result = prefixwall("forget", name, "--json", "--config", config)

    [replica] = json.loads(result.out)["replicas"]
    assert (result.code, replica["blocks"] > 0, replica["blocks_left"]) == (0, True, 0)
    assert replica["is_overwritten"] == (feature.name not in HYBRIDS)
    again = reply(server, staying, stock.prompt)
    assert again.hit == feature.full_hit
    assert is_same_output(again, stock.outputs[server.model])


def chat_hit(server, key, system, **fields):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": fresh_text(70)}]
    answer = server.post("/v1/chat/completions", key, messages=messages, max_tokens=1, **fields)
    return answer.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def suggestion(catalogue):
    deadline = time.monotonic() + 60
    while not (found := [each for each in catalogue.entries() if each.state == "suggested"]):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found[0]


def test_an_approved_preamble_is_shared(feature, server):
    system = fresh_text(LENGTH * BLOCK)
    assert [chat_hit(server, key, system) for key in server.tenants(3)] == [0, 0, 0]

    with server.admin.catalogue() as catalogue:
        entry = suggestion(catalogue)
        catalogue.approve(entry.id, "test")
    server.admin.wait_for_catalogue()
    keys = server.tenants(4)
    hits = [chat_hit(server, key, system) // BLOCK for key in keys]

    # A hybrid's second request is the one that leaves state where the prompts part.
    assert hits == [0, 0 if feature.name in HYBRIDS else feature.full_hit, *[feature.full_hit] * 2]
    if feature.name == "lora":
        # The approval holds for each model, and each computes its own blocks.
        for model in ("second", "base"):
            hits = [chat_hit(server, key, system, model=model) // BLOCK for key in keys[:2]]
            assert hits == [0, LENGTH]


def test_a_denial_stops_its_publication_and_the_lending_of_its_first_block(
    feature, server, tmp_path
):
    # The least that can hit. With fine hashes, that is half of one of vLLM's blocks.
    least = BLOCK * (2 if feature.name in ("eagle", "delta-net") else 1) + 1
    denied, allowed = fresh_tokens(LENGTH), fresh_tokens(LENGTH)
    keys = server.tenants(2)
    server.admin.configure(policy="selective", share="prompt")

    with server.admin.catalogue() as catalogue:
        body = {"model": server.model, "prompt": denied}
        catalogue.deny_body(Publication(tmp_path, body), "test")
        server.admin.wait_for_catalogue()
        assert [server.hit(key, denied[:least]) for key in keys] == [0, 0]
        publish(server, denied, allowed)
        hits = [server.hit(*server.tenants(1), each) for each in (denied, allowed)]
        assert hits == [0, feature.full_hit]

        (denial,) = (each for each in catalogue.entries() if each.state == "denied")
        catalogue.withdraw(denial.id, "test")
    server.admin.wait_for_catalogue()
    undenied = fresh_tokens(0, least)
    assert [server.hit(key, undenied) > 0 for key in keys] == [False, True]


@pytest.mark.parametrize("feature", ["lora"], indirect=True, scope="module")
def test_adapters_and_the_base_model_share_neither_blocks_nor_owners(stock, server):
    server.admin.configure(policy="selective", share="prompt")
    assert len({tuple(each.tokens) for each in stock.outputs.values()}) == 3
    keys = server.tenants(3)

    # After the first model, the same tokens are shared, and also in each tenant's own cache.
    for model, wanted in stock.outputs.items():
        replies = [reply(server, key, stock.prompt, model=model) for key in keys]
        assert [each.hit for each in replies] == [0, LENGTH, LENGTH]
        assert all(is_same_output(each, wanted) for each in replies)
