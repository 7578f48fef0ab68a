"""The API half's link to its engines, under faults and changes that a CPU server cannot show."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse

from prefixwall.config.editing import set_keys
from prefixwall.core.rule import PUBLIC, Sharing, one_off
from prefixwall.engines.api_half import ApiHalf
from prefixwall.engines.vllm import adapter, engine_hooks, link
from prefixwall.errors import PrefixWallError
from prefixwall.http.caller import Caller, current_caller
from prefixwall.http.routes import RANK_HEADER
from prefixwall.lab.strategies import chain
from prefixwall.tenants.deployment import LiveDeployment
from testbed.configs import add_key

TOKENS = list(range(49))
REQUESTER = one_off()._replace(sharing=Sharing.FULL)


class Cores:
    """vLLM's client of its engines, over our real hooks."""

    def __init__(self):
        self.core_engines, self.received = [], []
        self.scale_up()

    def scale_up(self):
        cache = SimpleNamespace(num_blocks=8)
        scheduler = SimpleNamespace(hash_block_size=16, block_size=16, kv_cache_config=cache)
        self.core_engines.append(SimpleNamespace(prefixwall=None, scheduler=scheduler))

    async def call_utility_all_async(self, method, *arguments):
        hook = getattr(engine_hooks, method.removeprefix("prefixwall"))
        return [hook(engine, *arguments) for engine in self.core_engines]

    async def add_request_async(self, request):
        self.received.append(request)

    def admit(self, request, rank=0):
        def build(incoming):
            assert incoming.cache_salt is None
            hashes = chain("abc")
            return (SimpleNamespace(block_hashes=hashes, num_prompt_tokens=49, _block_hasher=None),)

        (built,) = engine_hooks.admit(self.core_engines[rank].prefixwall, request, build)
        return built._block_hasher.admission


def engine_request(extras=None, shown_id="id", **fields):
    return SimpleNamespace(
        sampling_params=SimpleNamespace(extra_args=extras),
        request_id="the engine's id",
        external_req_id=shown_id,
        prompt_token_ids=TOKENS,
        cache_salt="the client's",
        **{"prompt_embeds": None, "mm_features": None, "lora_request": None} | fields,
    )


class Server:
    """It lists one file, whose prompt is `TOKENS`."""

    def __init__(self, path):
        self.live, self.cores = LiveDeployment(path), Cores()
        self.proved, self.warmed = [], []
        client = SimpleNamespace(
            engine_core=self.cores,
            shutdown=None,
            output_processor=SimpleNamespace(request_states={}),
            renderer=SimpleNamespace(tokenizer=None),
            vllm_config=SimpleNamespace(
                scheduler_config=SimpleNamespace(scheduler_cls=None),
                model_config=SimpleNamespace(served_model_name="m"),
            ),
        )
        state = SimpleNamespace(engine_client=client, args=SimpleNamespace(served_model_name=None))
        self.adapter = adapter.VllmAdapter(self._complete, state, self.live)
        self.adapter._prove = self._prove
        self.half = ApiHalf(self.live, self.adapter, None)

    async def send(self, request, is_known=True, **facts):
        """The request as an engine receives it."""
        current_caller.set(Caller("acme", REQUESTER, **facts) if is_known else None)
        await self.cores.add_request_async(request)
        return self.cores.received.pop()

    async def recheck(self):
        parts = self.adapter.reconcilers
        return [problem for part in parts for problem in await part(self.live.current)]

    async def _prove(self, rank):
        self.proved.append(rank)

    async def _complete(self, scope, receive, send):
        self.warmed.append(int(Request(scope).headers.get(RANK_HEADER, 0)))
        await self.cores.add_request_async(engine_request())
        await JSONResponse({})(scope, receive, send)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(engine_hooks, "show_logs", lambda: None)
    # These patch vLLM itself.
    for name in ("scope_media", "track_beam_searches"):
        monkeypatch.setattr(link, name, lambda *_: None)
    monkeypatch.setattr(
        adapter, "render", lambda _, route, body: asyncio.sleep(0, body.get("prompt", ()))
    )
    add_key(path := tmp_path / "prefixwall.toml", "acme")
    (tmp_path / "p.json").write_text(json.dumps({"model": "m", "prompt": TOKENS}))
    set_keys(path, publish=["p.json"])
    server = Server(path)
    asyncio.run(server.half.start())
    yield server
    server.half.close()


def sent(server, request, **facts):
    return asyncio.run(server.send(request, **facts))


def test_an_engine_added_by_scale_up_gets_the_settings_the_proof_and_what_is_public(server):
    # These engines have no pool to pin the file in.
    (no_pool,) = asyncio.run(server.recheck())
    assert "no entry is pinned" in no_pool
    server.cores.scale_up()
    assert asyncio.run(server.adapter.stats())[1] == {}

    assert asyncio.run(server.recheck()) == [no_pool]

    assert [each["published_prompts"] for each in asyncio.run(server.adapter.stats())] == [1, 1]
    assert (server.proved, server.warmed) == ([0, 1], [0])
    assert server.cores.admit(sent(server, engine_request()), 1).placement.grants == [(3, PUBLIC)]


def test_engines_without_the_plugin_are_a_reason_not_to_start(server, monkeypatch):
    monkeypatch.delattr(engine_hooks, "_configure")

    with pytest.raises(PrefixWallError, match="The engine half is not active"):
        asyncio.run(Server(server.live.current.path).half.start())


@pytest.mark.parametrize(
    ("allowed", "body_checked", "kept"),
    [
        ([], False, set()),
        (["kv_transfer_params"], False, set()),
        (["vllm_xargs"], False, {"knob"}),
        # vLLM's own, since the guard has dropped the client's.
        ([], True, {"knob"}),
    ],
)
def test_extra_arguments_of_an_upload_need_allow_fields(server, allowed, body_checked, kept):
    set_keys(server.live.current.path, allow_fields=allowed)
    for _ in range(2):
        server.live.poll()
    request = engine_request({"knob": 1, "kv_transfer_params": {}})

    assert (
        sent(server, request, body_checked=body_checked).sampling_params.extra_args.keys() == kept
    )


def test_an_id_that_gets_past_the_guard_is_cut_short(server):
    request = sent(server, engine_request(shown_id="x" * 5_000_000), chose_id=True)

    assert 100 < len(server.cores.admit(request).stamp.request_id) < 600


@pytest.mark.parametrize(
    ("fields", "public_tokens"),
    [
        ({}, 48),
        ({"mm_features": [SimpleNamespace(mm_position=SimpleNamespace(offset=20))]}, 16),
        ({"prompt_embeds": [[0.0]]}, 0),
        ({"lora_request": SimpleNamespace(lora_name="adapter")}, 48),
    ],
)
def test_only_plain_tokens_are_public(server, fields, public_tokens):
    stamp = server.cores.admit(sent(server, engine_request(**fields))).stamp

    assert (stamp.requester, stamp.tenant, stamp.public_tokens) == (
        REQUESTER,
        "acme",
        public_tokens,
    )


def test_a_request_with_no_caller_or_with_another_requests_stamp_shares_nothing(server):
    unknown, moved = sent(server, engine_request(), is_known=False), sent(server, engine_request())
    moved.request_id = "another"
    assert unknown.cache_salt != "the client's"

    placements = [server.cores.admit(request).placement for request in (unknown, moved)]

    assert [each.grants for each in placements] == [[], []]
    assert len({REQUESTER.namespace, *(each.rest for each in placements)}) == 3
    assert asyncio.run(server.adapter.stats())[0]["unstamped_requests"] == 2
