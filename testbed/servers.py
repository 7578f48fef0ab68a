"""The vLLM and SGLang servers that tests share, one at a time.

The HTTP server, scheduler and cache are always the engine's own. Most vLLM servers run without
kernels, and SGLang's have one layer of random weights. An engine's policies are one process,
switched through its config file. That file is the one that `prefixwall init` writes.
"""

import contextlib
import itertools
import random
import re
import time
from dataclasses import dataclass, field
from enum import Enum

import httpx
from sqlalchemy import select

from prefixwall import SMALL_MODEL
from prefixwall.approvals.entries import State
from prefixwall.config.keys import Role
from prefixwall.http.usage_fields import cached_tokens
from prefixwall.lab.local_server import local_server, serve_command
from prefixwall.lab.managed_server import ManagedServer
from prefixwall.store.tables import entries
from testbed import sglang
from testbed.configs import add_key
from testbed.environments import ROOT
from testbed.warm_start import ONE_THREAD, WarmProcess

# Tests count in vLLM's blocks. Each is two of SGLang's, so most counts hold for both engines.
BLOCK = 32
VLLM, SGLANG = "vllm", "sglang"
SEATS = 96
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
FLAGS = (
    *("--dtype=float32", "--max-model-len=2048", f"--block-size={BLOCK}", "--enforce-eager"),
    *("--num-gpu-blocks-override=160", "--enable-auto-tool-choice", "--tool-call-parser=hermes"),
    *("--scheduling-policy=priority", f"--max-num-seqs={SEATS}"),
)
HYBRID_FLAGS = (
    *(f"--block-size={BLOCK}", "--max-model-len=2048", "--enforce-eager"),
    *("--enable-auto-tool-choice", "--tool-call-parser=hermes"),
)
ONE_BLOCK_FLAGS = ("--block-size=1056", "--max-model-len=2048", "--enforce-eager")
SGLANG_FLAGS = (*sglang.ONE_LAYER, "--enable-metrics", "--enable-response-store")
SGLANG_TEMPLATE_FLAGS = (
    *(*sglang.ONE_LAYER, "--enable-response-store", "--tool-call-parser=qwen"),
    f"--chat-template={ROOT / 'tests' / 'engines' / 'sglang' / 'prints_fields.jinja'}",
)
DATED_TEMPLATE = f"--chat-template={ROOT / 'tests' / 'engines' / 'contract' / 'dated.jinja'}"
VISION_FLAGS = (
    *("--dtype=float32", "--max-model-len=512", f"--block-size={BLOCK}", "--enforce-eager"),
    *("--mm-processor-kwargs", '{"do_image_splitting": false}', "--skip-mm-profiling"),
    *("--limit-mm-per-prompt", '{"image": 1}', "--max-num-batched-tokens=512"),
)
ENV = {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}


_NO_KERNELS_FOLDER = str(ROOT / "tests" / "no_kernels")
# Lets any build of vLLM serve without a model. It also needs --no-async-scheduling.
NO_KERNELS = {"PYTHONPATH": _NO_KERNELS_FOLDER, "CUDA_VISIBLE_DEVICES": ""}
# Without kernels, a step that serves a prompt of this one token takes as long as a model's would.
SLOW_TOKEN = 99


class Layers(Enum):
    FULL = "Full attention, with or without the model."
    HYBRID = "A full and a sliding-window layer, which only the fake kernels have."
    MODEL = "The model's own, for tests that read what it says."


@dataclass(frozen=True)
class Spec:
    protected: bool
    flags: tuple = FLAGS
    layers: Layers = Layers.FULL
    model: str = SMALL_MODEL
    engine: str = VLLM


# What each policy's server changes in the config. `selective` is the paper's, which shares whole
# prompts: under `share = "preamble"` it would share no prompt that is sent as tokens.
POLICIES = {
    "isolate": {},
    "selective": {"policy": "selective", "share": "prompt"},
    "open": {"policy": "open"},
}
# In the order that they run.
SPECS = {
    "stock": Spec(False),
    **dict.fromkeys(POLICIES, Spec(True)),
    "dated": Spec(True, (*FLAGS, DATED_TEMPLATE)),
    "uncached": Spec(False, (*FLAGS, "--no-enable-prefix-caching")),
    "stock-hybrid": Spec(False, HYBRID_FLAGS, Layers.HYBRID),
    "hybrid": Spec(True, HYBRID_FLAGS, Layers.HYBRID),
    "one-block": Spec(True, ONE_BLOCK_FLAGS, Layers.HYBRID),
    "stock-vision": Spec(False, VISION_FLAGS, model=VISION_MODEL),
    "vision": Spec(True, VISION_FLAGS, model=VISION_MODEL),
    "stock-model": Spec(False, layers=Layers.MODEL),
    "model": Spec(True, layers=Layers.MODEL),
    "sglang-stock": Spec(False, SGLANG_FLAGS, engine=SGLANG),
    **{f"sglang-{policy}": Spec(True, SGLANG_FLAGS, engine=SGLANG) for policy in POLICIES},
    "sglang-dated": Spec(True, (*SGLANG_FLAGS, DATED_TEMPLATE), engine=SGLANG),
    "sglang-template": Spec(True, SGLANG_TEMPLATE_FLAGS, engine=SGLANG),
}

_TENANTS = {VLLM: 520, SGLANG: 520}
_prompt_seeds = itertools.count()


def fresh_tokens(blocks, extra=1):
    """A prompt that no other test sends."""
    return random.Random(next(_prompt_seeds)).choices(range(100, 20000), k=blocks * BLOCK + extra)


def fresh_text(words):
    rng = random.Random(f"text {next(_prompt_seeds)}")
    return " ".join(
        rng.choices(
            ["red", "blue", "dog", "cat", "sun", "sea", "one", "two", "old", "new"], k=words
        )
    )


@dataclass
class Server:
    url: str
    model: str
    log: object
    admin: ManagedServer
    http: httpx.Client = field(default_factory=lambda: httpx.Client(timeout=300, trust_env=False))
    engine: str = VLLM
    publisher_key: str | None = None
    _used: int = 0

    @property
    def block(self):
        """The tokens in each block that the rules work on."""
        return 16 if self.engine == SGLANG else BLOCK

    def tenants(self, count):
        """Keys of tenants that no other test has used."""
        self._used += count
        keys = self.admin.tenant_keys[self._used - count : self._used]
        assert len(keys) == count, "raise the number of tenants in testbed/servers.py"
        return keys

    def request(self, method, path, key=None, headers=None, **options):
        credentials = {"authorization": f"Bearer {key}"} if key else {}
        headers = credentials | (headers or {})
        return self.http.request(method, self.url + path, headers=headers, **options)

    def post(self, path, key, headers=None, **body):
        return self.request("POST", path, key, headers, json={"model": self.model, **body})

    def cached(self, path, key, headers=None, **body):
        """Tokens of the prompt that were found in the cache."""
        response = self.post(path, key, headers, **body)
        assert response.is_success, response.text
        assert response.json()["usage"]
        return cached_tokens(response.json()) or 0

    def hit_tokens(self, key, tokens, headers=None, **body):
        return self.cached("/v1/completions", key, headers, prompt=tokens, max_tokens=1, **body)

    def hit(self, key, tokens, headers=None, **body):
        """The same in whole `BLOCK`s."""
        return self.hit_tokens(key, tokens, headers, **body) // BLOCK


@contextlib.contextmanager
def running(command, admin, model=SMALL_MODEL, env=None, **options):
    log = admin.config.parent / "server.log"
    with local_server(command, log, ENV | (env or {}), **options) as local:
        admin.url = local.url
        server = Server(local.url, model, log, admin)
        with server.http:
            yield server


class Servers:
    """`quick` servers fork (see warm_start.py and forking.py), and load a model only if need be."""

    def __init__(self, new_folder, quick):
        self._new_folder, self.quick = new_folder, quick
        self._stack = contextlib.ExitStack()
        self._spec = self._server = self._baseline = None

    def get(self, name):
        spec, kind = SPECS[name], name.removeprefix(f"{SGLANG}-")
        if spec != self._spec:
            self.stop()
            # Each edit rewrites the whole config, so it lists no more tenants than are needed.
            tenants = _TENANTS[spec.engine] if kind in ("stock", *POLICIES) else 30
            admin = ManagedServer(self._new_folder(name), tenants)
            publisher_key = add_key(admin.config, "docs", Role.PUBLISHER)
            self._server = self._stack.enter_context(self.start(spec, admin))
            self._server.engine, self._server.publisher_key = spec.engine, publisher_key
            self._spec, self._baseline = spec, admin.config.read_text()
        if spec.protected:
            self._reset_config(POLICIES.get(kind, {}))
            self._withdraw_decisions()
        return self._server

    def start(self, spec, admin):
        config = admin.config if spec.protected else None
        if spec.engine == SGLANG:
            flags = [*spec.flags, f"--served-model-name={spec.model}"]
            command = sglang.serve_command(flags, config, sglang.model_folder())
            if self.quick:
                return running(sglang.forking(command), admin, env=sglang.ENV | ONE_THREAD)
            return running(command, admin, env=sglang.ENV)
        flags, options = [*spec.flags], {}
        if self.quick:
            options = {"start_process": WarmProcess, "env": {"PYTHONPATH": _NO_KERNELS_FOLDER}}
            if spec.layers is not Layers.MODEL:
                flags += ["--no-async-scheduling", "--worker-cls=no_kernels_worker.NoKernelsWorker"]
            if spec.layers is Layers.FULL:
                flags += ["--disable-hybrid-kv-cache-manager"]
        elif spec.layers is Layers.HYBRID:
            options = {"env": NO_KERNELS}
            flags += ["--no-async-scheduling"]
        return running(serve_command(spec.model, flags, config), admin, spec.model, **options)

    def _reset_config(self, changes):
        wanted = self._baseline
        for key, value in changes.items():
            wanted = re.sub(f"(?m)^{key} = .*", f'{key} = "{value}"', wanted, count=1)
        if re.search('(?m)^policy = "selective"', wanted + self._server.admin.config.read_text()):
            # Ends the window, and with it the owners, flags and tightened rules of earlier tests.
            self._write_config(f"window = 1e-6\n{wanted}")
        self._write_config(wanted)
        # A database that has just been opened counts as a problem until it has been read.
        deadline = time.monotonic() + 60
        while (status := self._server.admin.status())["config_broken"]:
            assert time.monotonic() < deadline, status["problems"]
            time.sleep(0.05)

    def _write_config(self, text):
        admin = self._server.admin
        if admin.config.read_text() != text:
            staged = admin.config.with_suffix(".new")
            staged.write_text(text)
            staged.replace(admin.config)
            admin.wait_for_config()

    def _withdraw_decisions(self):
        admin = self._server.admin
        with admin.catalogue() as catalogue:
            # Listing the entries would have the server measure every suggestion.
            with catalogue.database.reading() as connection:
                made = entries.c.decision.in_([State.APPROVED, State.DENIED])
                decided = connection.scalars(select(entries.c.id).where(made)).all()
            for id in decided:
                catalogue.withdraw(id, "testbed")
        if decided:
            admin.wait_for_catalogue()

    def stop(self):
        self._stack.close()
        self._spec = None
