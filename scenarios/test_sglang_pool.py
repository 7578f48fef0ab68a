"""Fair eviction, pins, expiry and forgetting in a small pool of real SGLang's, beside stock."""

import contextlib
import json
import random
from typing import NamedTuple

import pytest

from prefixwall.lab.managed_server import ManagedServer
from scenarios.sglang_runs import TWO_RANKS, generate, publish
from testbed import sglang
from testbed.fixtures import OWN
from testbed.gateways import wait_for
from testbed.servers import Server, fresh_tokens, running
from testbed.warm_start import ONE_THREAD
from tests.commands import prefixwall

pytestmark = pytest.mark.engine(OWN)

POOL, LONGEST = 2048, 512
# Each has its model, flags and variables.
LAYOUTS = {
    "rust": ("full_attention", [], {}),
    "python-pages": (
        "full_attention",
        ["--page-size=16"],
        {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"},
    ),
    "window": ("sliding_window", ["--swa-full-tokens-ratio=1"], {}),
    "two-ranks": ("full_attention", ["--tp-size=2"], TWO_RANKS),
}
# 96 tokens of these can be hit.
QUIET, PUBLIC = fresh_tokens(0, 97), fresh_tokens(0, 96)
# They begin alike, and together they outgrow the pool.
CROWD = [QUIET[:40] + fresh_tokens(0, 150) for _ in range(12)]


@contextlib.contextmanager
def start(folder, model, flags, env, *, protected):
    admin = ManagedServer(folder, 60)
    flags = [*flags, f"--max-total-tokens={POOL}", f"--context-length={LONGEST}"]
    flags.append("--chunked-prefill-size=256")
    command = sglang.serve_command(flags, admin.config if protected else None, model)
    if "--tp-size=2" not in flags:
        command = sglang.forking([each for each in command if each != "--disable-overlap-schedule"])
    env = sglang.ENV | ONE_THREAD | env | {"TEST_POOL_PROBE": str(folder)}
    env |= {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "5"}
    with running(command, admin, model, env) as server:
        yield server


def hit(server, key, prompt):
    return generate(server, key, [prompt], tokens=1)[0].hit


def flood(server, keys, tokens=POOL + LONGEST):
    for number in range(tokens // 256):
        hit(server, keys[number % len(keys)], fresh_tokens(0, 256))


def hit_after_flood(server, flooders):
    (quiet,) = server.tenants(1)
    hit(server, quiet, QUIET)
    flood(server, flooders)
    return hit(server, quiet, QUIET)


def quiet_hit_rate(server):
    """Five tenants hold conversations. After each turn, a flood sends 512 fresh tokens."""
    rng, (flooder, *quiet) = random.Random(0), server.tenants(6)
    talks, hits, sent = {key: fresh_tokens(0, 64) for key in quiet}, 0, 0
    for _ in range(30):
        talk = talks[key := rng.choice(quiet)]
        talk += fresh_tokens(0, 16)
        hits, sent = hits + hit(server, key, talk), sent + len(talk)
        flood(server, [flooder], 512)
    return hits / sent


def crowd_outputs(server):
    outputs = generate(server, server.tenants(1)[0], CROWD)
    assert any(each.retractions for each in outputs)
    return outputs


def pool_of(server):
    info = server.request("GET", "/server_info", server.admin.operator_key).json()
    return info["internal_states"][0]


class Stock(NamedTuple):
    outputs: list
    hit_after_flood: int
    hit_rate: float


class Run(NamedTuple):
    layout: str
    server: Server
    stock: Stock


@pytest.fixture(scope="module")
def stocks():
    return {}


@pytest.fixture(scope="module", params=LAYOUTS)
def started(request, stocks, tmp_path_factory):
    # Here, so that collecting the scenarios does not import torch.
    from testbed import tiny_models

    (kind, *launch), folder = LAYOUTS[request.param], tmp_path_factory.mktemp
    model = tiny_models.write_model(folder("model"), getattr(tiny_models, kind)())
    if kind not in stocks:
        with start(folder("stock"), model, *launch, protected=False) as server:
            flooded = hit_after_flood(server, server.tenants(1))
            stocks[kind] = Stock(crowd_outputs(server), flooded, quiet_hit_rate(server))
    with start(folder("ours"), model, *launch, protected=True) as server:
        yield Run(request.param, server, stocks[kind])


@pytest.fixture
def run(started):
    admin = started.server.admin
    admin.configure(publish=[], cache_ttl=None, cache_hold="1h", pinned_share=0.1)
    admin.purge()
    yield started
    is_python = pool_of(started.server)["tree_core"] == "UnifiedTreeCore"
    assert is_python == (started.layout == "python-pages")
    assert admin.metric("prefixwall_pool_failed") == admin.config.with_name("break").exists()


def test_a_flood_takes_only_its_own_tokens(run):
    assert run.stock.hit_after_flood == 0
    assert hit_after_flood(run.server, run.server.tenants(1)) == 96


def test_many_free_accounts_count_as_one(run):
    guests = run.server.tenants(10)
    run.server.admin.set_tenants(guests, sharing="read")
    (quiet,), prompt = run.server.tenants(1), fresh_tokens(0, 401)
    run.server.admin.set_tenants([quiet], sharing="full")

    hit(run.server, quiet, prompt)
    flood(run.server, guests)

    # It holds more than any one of them.
    assert hit(run.server, quiet, prompt) == 400


def test_what_has_been_idle_for_the_hold_goes_first(run):
    run.server.admin.configure(cache_hold=1e-6)

    assert hit_after_flood(run.server, run.server.tenants(1)) == 0


def test_quiet_tenants_keep_their_hits(run):
    rate = quiet_hit_rate(run.server)

    print(
        f"\n{run.layout}: {rate:.1%} of quiet tenants' tokens hit. Stock: {run.stock.hit_rate:.1%}"
    )
    assert rate > 0.7 > 0.55 > run.stock.hit_rate


def test_a_pin_hits_at_first_and_after_a_flood_and_a_purge(run):
    server, admin, hits = run.server, run.server.admin, []
    # By age alone, so that only the pin keeps it.
    admin.configure(cache_hold=0)
    publish(server, PUBLIC)
    for disturb in (lambda: None, lambda: flood(server, server.tenants(1)), admin.purge):
        disturb()
        wait_for(lambda: admin.metric("prefixwall_pinned_blocks") == 6)
        hits.append(hit(server, server.tenants(1)[0], PUBLIC + fresh_tokens(0, 8)))
    admin.configure(pinned_share=0.01)
    wait_for(lambda: admin.metric("prefixwall_pinned_blocks") == 0)
    flood(server, server.tenants(1))

    assert hits == [96] * 3
    assert hit(server, server.tenants(1)[0], PUBLIC + fresh_tokens(0, 8)) == 0


def test_private_tokens_expire_on_an_idle_server_and_public_ones_stay(run):
    server, admin, (key,) = run.server, run.server.admin, run.server.tenants(1)
    admin.configure(pinned_share=0)
    publish(server, PUBLIC)
    admin.purge()
    prompt = PUBLIC + QUIET
    assert [hit(server, key, prompt) for _ in range(2)] == [0, 192]
    before = admin.metric("prefixwall_expired_blocks_total")

    admin.configure(cache_ttl=1)
    wait_for(lambda: pool_of(server)["cached_rows"] == 96)
    wait_for(lambda: admin.metric("prefixwall_expired_blocks_total") >= before + 6)

    assert hit(server, key, prompt) == 96


def test_forget_removes_and_overwrites_one_tenants_tokens(run):
    server, (leaving, staying) = run.server, run.server.tenants(2)
    wanted = generate(server, staying, [QUIET])[0]
    others = pool_of(server)["cached_rows"]
    generate(server, leaving, CROWD[:3])
    name, before = server.admin.name_of(leaving), pool_of(server)

    receipt = prefixwall("forget", name, "--json", "--config", server.admin.config).out

    (told,) = json.loads(receipt)["replicas"]
    after = pool_of(server)
    assert told["is_done"]
    assert told["blocks"] * 16 >= before["cached_rows"] - others > 0
    assert after["cached_rows"] == others
    assert told["is_overwritten"] == (run.layout != "window")
    if told["is_overwritten"]:
        assert before["written_rows"] > after["written_rows"] == others
    again = generate(server, staying, [QUIET])[0]
    assert again.hit == 96
    assert again.equals(wanted)


def test_outputs_equal_stocks_under_retraction_with_pins_and_expiry(run):
    publish(run.server, PUBLIC)
    run.server.admin.configure(cache_ttl=1)
    flood(run.server, run.server.tenants(2))

    outputs = crowd_outputs(run.server)

    assert all(map(type(outputs[0]).equals, outputs, run.stock.outputs))


def test_after_a_fault_sglang_evicts_by_itself(run):
    """It comes last, since the fault lasts."""
    server, admin = run.server, run.server.admin
    publish(server, PUBLIC)
    wait_for(lambda: admin.metric("prefixwall_pinned_blocks"))
    flood(server, server.tenants(1))
    admin.config.with_name("break").touch()
    pool_of(server)

    outputs = crowd_outputs(server)

    assert all(map(type(outputs[0]).equals, outputs, run.stock.outputs))
    wait_for(lambda: admin.metric("prefixwall_pool_failed"))
    assert admin.metric("prefixwall_pinned_blocks") == 0
    assert hit_after_flood(server, server.tenants(1)) == 0
    admin.purge()
