"""SGLang's other cache layouts, on tiny random weights.

Each has one server. The `open` policy, under which all tenants have one namespace, shows the leak.
"""

from typing import NamedTuple

import pytest

from scenarios.sglang_runs import TWO_RANKS, generate, publish, start
from testbed.fixtures import OWN
from testbed.servers import Server, fresh_tokens

pytestmark = pytest.mark.engine(OWN)

FEATURES = ("large-pages", "sliding-window", "file-storage", "data-parallel", "lora")
# The public part ends inside a large page. Each part is long enough to be fetched from storage.
PUBLIC, SECRET = 336, 305
WHOLE = PUBLIC + SECRET - 1
HICACHE_FLAGS = (
    *("--enable-hierarchical-cache", "--hicache-storage-backend=file"),
    *("--hicache-io-backend=direct", "--hicache-mem-layout=layer_first"),
    "--hicache-storage-prefetch-policy=wait_complete",
)


class Feature(NamedTuple):
    server: Server
    page: int
    # For each cache to test, the fields that send a request there.
    caches: list
    has_storage: bool

    def send(self, key, prompt, **fields):
        if self.has_storage:
            # This empties the tiers in memory, so any hit is from a file.
            flush = "/flush_cache?timeout=30"
            self.server.request("POST", flush, self.server.admin.operator_key).raise_for_status()
        return generate(self.server, key, [prompt], tokens=8, **fields)[0]


@pytest.fixture(scope="module", params=FEATURES)
def running_feature(request, tmp_path_factory):
    # Here, so that collecting the scenarios does not import torch.
    from testbed import tiny_models

    folder, config = tmp_path_factory.mktemp(request.param), tiny_models.full_attention()
    flags, env, page, caches = [], {}, 1, [{}]
    match request.param:
        case "large-pages":
            page = 64
        case "sliding-window":
            config = tiny_models.sliding_window()
        case "file-storage":
            flags, page = HICACHE_FLAGS, 16
            env = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(folder / "storage")}
        case "data-parallel":
            flags, env = ["--dp-size=2"], TWO_RANKS
            caches = [{"routed_dp_rank": rank} for rank in range(2)]
        case "lora":
            names = enumerate(["first", "second"])
            adapters = [f"{n}={tiny_models.write_adapter(folder / n, seed)}" for seed, n in names]
            flags = ["--enable-lora", "--lora-backend=torch_native", "--lora-paths", *adapters]
            env, caches = {"TEST_WITHOUT_PINNED_MEMORY": "1"}, [{"lora_path": "first"}]
    model = tiny_models.write_model(folder / "model", config)
    flags = [*flags, f"--page-size={page}"]
    with start(folder, flags, protected=True, model=model, env=env) as server:
        server.admin.configure(allow_fields=["data_parallel_rank"], public_adapters=["*"])
        yield Feature(server, page, caches, request.param == "file-storage")
        assert server.admin.metric("prefixwall_errors_total") == 0


@pytest.fixture
def feature(running_feature):
    running_feature.server.admin.start_afresh(policy="isolate", share="preamble", publish=[])
    return running_feature


def only_with(name):
    return pytest.mark.parametrize("running_feature", [name], indirect=True, scope="module")


def hits_of_repeat_and_guesses(feature, public, fields):
    """The owner's repeat, then a wrong guess, one that is right for a block, and a right one."""
    (owner, *probers), secret = feature.server.tenants(4), fresh_tokens(0, SECRET)
    guesses = [secret[:right] + fresh_tokens(0, SECRET - right) for right in (0, 20, SECRET)]
    feature.send(owner, public + secret, **fields)
    attempts = zip((owner, *probers), (secret, *guesses), strict=True)
    return [feature.send(key, public + text, **fields).hit for key, text in attempts]


def test_without_protection_a_right_guess_hits(feature):
    feature.server.admin.configure(policy="open")
    for fields in feature.caches:
        repeat, wrong, _, right = hits_of_repeat_and_guesses(
            feature, fresh_tokens(0, PUBLIC), fields
        )
        assert repeat == right == WHOLE
        assert wrong <= PUBLIC


def test_no_guess_hits_beyond_a_published_prefix(feature):
    public = fresh_tokens(0, PUBLIC)
    publish(feature.server, public, **feature.caches[0])
    granted = PUBLIC - PUBLIC % feature.page
    for fields in feature.caches:
        assert hits_of_repeat_and_guesses(feature, public, fields) == [WHOLE, *[granted] * 3]


def test_outputs_from_own_and_shared_blocks_equal_those_from_none(feature):
    feature.server.admin.configure(policy="selective", share="prompt")
    for fields in feature.caches:
        (owner, *others), prompt = feature.server.tenants(3), fresh_tokens(0, WHOLE + 1)
        cold, *later = (feature.send(key, prompt, **fields) for key in (owner, owner, *others))
        # Unless this changes the output, wrong blocks would go unnoticed.
        altered = feature.send(owner, fresh_tokens(0, PUBLIC) + prompt[PUBLIC:], **fields)

        assert [each.hit for each in (cold, *later)] == [0, WHOLE, WHOLE, WHOLE]
        assert all(each.equals(cold) for each in later)
        assert not altered.equals(cold)


def test_a_purge_empties_every_cache(feature):
    (key,), prompt = feature.server.tenants(1), fresh_tokens(0, WHOLE + 1)

    def hits():
        return {feature.send(key, prompt, **fields).hit for fields in feature.caches}

    assert [hits(), hits()] == [{0}, {WHOLE}]
    feature.server.admin.purge()
    assert hits() == {0}


@only_with("lora")
def test_adapters_and_the_base_model_share_neither_blocks_nor_owners(feature):
    feature.server.admin.configure(policy="selective", share="prompt")
    keys, prompt = feature.server.tenants(3), fresh_tokens(2)
    # After the first model, the same tokens are shared, and also in each tenant's own cache.
    for adapter in ("first", "second", None):
        outputs = [feature.send(key, prompt, lora_path=adapter) for key in keys]
        assert [each.hit for each in outputs] == [0, 64, 64]
        assert outputs[2].equals(outputs[0])


@only_with("lora")
def test_each_adapter_changes_the_output(feature):
    """Otherwise the outputs above could not show a block taken from another adapter."""
    (key,), prompt = feature.server.tenants(1), fresh_tokens(2)
    outputs = [feature.send(key, prompt, lora_path=name) for name in ("first", "second", None)]
    assert len({tuple(each.logprobs) for each in outputs}) == 3
