"""Our hooks in states that a CPU server cannot show. Small models stand in for SGLang's parts."""

import asyncio
import functools
import json
import sys
from array import array
from types import SimpleNamespace

import msgspec
import pytest

from prefixwall.config.editing import set_keys
from prefixwall.engines.engine_half import EngineHalf
from prefixwall.engines.hooked import engine_settings
from prefixwall.engines.sglang import engine_hooks, link, purging
from prefixwall.engines.sglang.calls import Call, current_call
from prefixwall.engines.sglang.identities import BLOCK_TOKENS, Identities
from prefixwall.http.refusals import RefusedError
from testbed.configs import add_key, load_deployment

BORROWED = 4 * BLOCK_TOKENS


@pytest.fixture(autouse=True)
def sglang_modules(monkeypatch):
    # To `Tree`, a key is only its limit.
    common = SimpleNamespace(
        _req_radix_key=lambda tree, request, tokens, limit: limit, MatchPrefixParams=dict
    )
    kinds = ("ClearHiCache", "ContinueGeneration", "PauseGeneration")
    messages = SimpleNamespace(**{f"{kind}ReqInput": dict for kind in kinds})
    monkeypatch.setitem(sys.modules, "sglang.srt.mem_cache", SimpleNamespace(common=common))
    monkeypatch.setitem(sys.modules, "sglang.srt.managers.io_struct", messages)


class Tree:
    """Has `common` tokens of the prompt. If there are `ends`, a hit can end only at those."""

    supports_media_prefix = True

    def __init__(self, common, page_size=1, is_eagle=False, ends=None):
        self.common, self.page_size, self.ends = common, page_size, ends
        self.tree_core = SimpleNamespace(is_eagle=is_eagle)

    def match_prefix(self, params):
        hit = max(min(self.common, params["key"]) - self.tree_core.is_eagle, 0)
        hit -= hit % self.page_size
        if self.ends:
            hit = max(end for end in (0, *self.ends) if end <= hit)
        return SimpleNamespace(device_prefix_len=hit, host_hit_length=0)


def stock_match(request, tree, tokens, max_prefix_len):
    return tree.match_prefix({"key": max_prefix_len}).device_prefix_len


def hit_in(tree, is_hooked=True):
    identities = Identities("salt", borrowed_tokens=BORROWED)
    request = SimpleNamespace(cache_salt=engine_hooks.COMMON_SALT, prefixwall=identities)
    match = functools.partial(engine_hooks.match, stock_match) if is_hooked else stock_match
    return match(request, tree, (), max_prefix_len=BORROWED + 5)


@pytest.mark.parametrize(("is_hooked", "outcomes"), [(False, BLOCK_TOKENS), (True, 1)])
@pytest.mark.parametrize("is_eagle", [False, True])
def test_a_hit_does_not_show_where_in_a_block_the_lenders_text_leaves(
    is_eagle, is_hooked, outcomes
):
    second_block = range(BLOCK_TOKENS, 2 * BLOCK_TOKENS)

    hits = {hit_in(Tree(common, is_eagle=is_eagle), is_hooked) for common in second_block}

    assert len(hits) == outcomes


@pytest.mark.parametrize(
    ("tree", "hit"),
    [
        pytest.param(Tree(BORROWED, is_eagle=True), BORROWED - 1, id="eagle"),
        pytest.param(Tree(BORROWED - 1, 8, is_eagle=True), 40, id="eagle with pages"),
    ],
)
def test_whole_blocks_are_still_hit(tree, hit):
    assert hit_in(tree) == hit


@pytest.mark.parametrize(("is_hooked", "hit"), [(False, 53), (True, 16)])
def test_a_cut_hit_does_not_fall_back_to_a_state_inside_an_earlier_block(is_hooked, hit):
    assert hit_in(Tree(53, ends=(16, 37, 53)), is_hooked) == hit


@pytest.mark.parametrize(("name", "is_plain"), [("uocr_doc_page_base", False), ("other", True)])
def test_a_parameter_that_shifts_positions_makes_a_request_private(name, is_plain):
    request = SimpleNamespace(sampling_params=SimpleNamespace(custom_params={name: 1}))

    assert link.is_plain_text(request) == is_plain


class Manager:
    """The API process, and schedulers that finish pending work only while they run."""

    def __init__(self, backend=None, cleared=(True,), is_pause=False, has_pending=False):
        self.backend, self.cleared, self.has_pending = backend, cleared, has_pending
        self.is_pause, self.is_running = is_pause, not is_pause

    def config_value(self, name):
        return {"hicache_storage_backend": self.backend}[name]

    async def pause_generation(self, message):
        self.is_pause, self.is_running = True, False

    async def continue_generation(self, message):
        self.is_pause, self.is_running = False, True

    async def _async_dispatch_to_scheduler(self, message):
        assert self.is_pause
        self.is_running, self.has_pending = True, False

    async def flush_cache(self):
        return SimpleNamespace(success=not self.is_running and not self.has_pending)

    async def clear_hicache_storage_communicator(self, message):
        return [SimpleNamespace(success=each) for each in self.cleared]


def test_a_purge_lets_the_scheduler_finish_what_blocks_the_flush():
    manager = Manager(has_pending=True)

    assert asyncio.run(purging.purge(manager))
    assert manager.is_running
    assert not manager.is_pause


def test_a_purge_never_runs_a_server_that_the_operator_has_paused(monkeypatch):
    monkeypatch.setattr(purging, "_FLUSH_SECONDS", 0.05)
    manager = Manager(is_pause=True, has_pending=True)

    assert not asyncio.run(purging.purge(manager))
    assert manager.is_pause
    assert manager.has_pending


def test_a_pause_that_fails_half_way_is_undone():
    class Failing(Manager):
        async def pause_generation(self, message):
            self.is_pause = True
            raise OSError

    manager = Failing()

    with pytest.raises(OSError, match=r"^$"):
        asyncio.run(purging.purge(manager))
    assert not manager.is_pause


@pytest.mark.parametrize("cleared", [(True, True), (True, False)])
def test_a_purge_needs_every_ranks_storage_cleared(cleared):
    assert asyncio.run(purging.purge(Manager("file", cleared))) == all(cleared)


def test_a_purge_says_so_if_the_backend_may_delete_nothing():
    manager = Manager("eic")

    with pytest.raises(RefusedError) as refusal:
        asyncio.run(purging.purge(manager))
    assert "eic storage" in refusal.value.message
    assert not manager.is_pause


@pytest.mark.parametrize(
    ("clear", "success"),
    [(lambda: True, True), (lambda: None, True), (lambda: False, False), (lambda: 1 / 0, False)],
)
def test_a_scheduler_reports_what_its_backend_did(clear, success):
    controller = SimpleNamespace(storage_backend=SimpleNamespace(clear=clear))
    scheduler = SimpleNamespace(tree_cache=SimpleNamespace(cache_controller=controller))

    reply = engine_hooks.clear_storage(lambda *_: SimpleNamespace(success=True), scheduler, None)

    assert reply.success is success


class Stats(msgspec.Struct, frozen=True):
    prompt_tokens: int
    cached_tokens: int = 0
    cached_tokens_details: None = None


@pytest.fixture
def billed(tmp_path):
    """Serves one prompt, of which the scheduler runs `run_tokens`. Gives its lines' counts."""
    path, log = tmp_path / "prefixwall.toml", tmp_path / "usage.jsonl"
    add_key(path, "acme")
    set_keys(path, usage_log=log.name)
    log.touch()
    manager = SimpleNamespace(max_req_input_len=1000, rid_to_state={})
    # With pipeline stages, it makes no call to a pool.
    engine = link.EngineLink(manager, SimpleNamespace(dllm_algorithm=None, pp_size=2), 1000, tuple)

    async def serve(run_tokens, choices, fields):
        await engine.configure(engine_settings(load_deployment(path)))
        current_call.set(Call(SimpleNamespace(parallel_sample_num=choices)))
        params = SimpleNamespace(custom_params=None, max_new_tokens=1)
        # With several choices, the prompt is first sent on its own.
        for rid in map(str, range(choices + (choices > 1))):
            state = manager.rid_to_state[rid] = SimpleNamespace(request_stats=None)
            await engine.place(
                SimpleNamespace(rid=rid, lora_name=None, sampling_params=params, **fields)
            )
            assert link.note_stats(lambda _: Stats(run_tokens), state) == Stats(run_tokens)

    def billed(run_tokens, choices=1, **fields):
        asyncio.run(serve(run_tokens, choices, fields))
        engine.close()
        return [json.loads(line)["prompt_tokens"] for line in log.read_text().splitlines()]

    return billed


@pytest.mark.parametrize("choices", [1, 2])
@pytest.mark.parametrize(
    ("sent_tokens", "run_tokens", "lines"),
    [
        pytest.param(40, 40, [40], id="served"),
        pytest.param(1, 1, [1], id="one token"),
        pytest.param(40, 1, [], id="rejected"),
        pytest.param(40, 600, [600], id="an image is expanded"),
    ],
)
def test_a_line_has_the_tokens_that_the_scheduler_ran(
    billed, choices, sent_tokens, run_tokens, lines
):
    assert billed(run_tokens, choices, input_ids=array("q", range(sent_tokens))) == lines


@pytest.mark.parametrize(("run_tokens", "lines"), [(5, [5]), (1, [])])
def test_embeddings_as_input_are_billed_unless_rejected(billed, run_tokens, lines):
    assert billed(run_tokens, input_ids=None, input_embeds=[[0.0]] * 5) == lines


def test_a_fault_in_the_accounts_does_not_reach_sglang(billed, monkeypatch):
    monkeypatch.setattr(EngineHalf, "first_output", lambda *_, **__: 1 / 0)

    assert billed(40, input_ids=array("q", range(40))) == []
