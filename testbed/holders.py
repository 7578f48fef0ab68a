"""Searches a real engine's processes for what holds a request's content, or was keyed on it.

Tenants take turns to send new content and to repeat another's. An object that always gains fewer
members from a repeat is a shared cache, whatever its key. One that still has the first tenant's
text, tokens or image at the end holds content.
Out of its sight are native memory, tensors, and a cache too small for one turn's requests.
"""

import base64
import contextlib
import io
import itertools
import os
import random
import string
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import Client
from pathlib import Path

import psutil
import torch
from PIL import Image
from tokenizers import Tokenizer

from prefixwall.lab.local_server import serve_command
from prefixwall.lab.managed_server import ManagedServer
from testbed import sglang
from testbed.environments import ROOT
from testbed.servers import BLOCK, NO_KERNELS, SGLANG, VLLM, running
from testbed.tiny_vision import write_vision_model
from testbed.warm_start import ONE_THREAD, WarmProcess

# What may hold content under PrefixWall, and why no other tenant can reach it. Nothing may be
# keyed on content alone.
EXPLAINED = {
    "Renderings._known": "The tokens of preambles. Its keys start with the cache scope.",
    "prefixwall.engines.grammars._kept": "Its keys start with the cache scope.",
    "XGrammarGrammarBackend.cache": "SGLang's grammars. Its keys compare the cache scope.",
    "XGrammarGrammarBackend._cache_entry_bytes": "Their sizes, under the same keys.",
    "XGrammarGrammar.key_string": "The source of one of those grammars.",
}

_PROBE = str(ROOT / "testbed" / "holder_probe")
_MODEL = "tiny"
_COMMON_FLAGS = (f"--served-model-name={_MODEL}", "--load-format=dummy")
_VLLM_FLAGS = (
    *(*_COMMON_FLAGS, f"--block-size={BLOCK}", "--max-model-len=2048", "--enforce-eager"),
    *("--enable-auto-tool-choice", "--tool-call-parser=hermes", "--enable-prompt-embeds"),
    *('--limit-mm-per-prompt={"image": 1, "video": 0}', "--skip-mm-profiling"),
    *("--no-async-scheduling", "--disable-hybrid-kv-cache-manager"),
)
_SGLANG_FLAGS = (
    *(*_COMMON_FLAGS, "--tool-call-parser=qwen"),
    *("--mm-attention-backend=sdpa", "--mm-preprocess-cache-size-mb=64"),
)
# Whether each turn's content is new, or the last one again. With no rhythm for a timer to follow.
_IS_NEW = [True, False, True, True, False, False, True, False, True, True, False, False]
_WARM_UPS = 3
# PrefixWall counts preambles in the background, and that work must fall in its own turn.
_SETTLE_SECONDS = 0.7
_seeds = itertools.count()


@dataclass
class Found:
    keyed: set
    holding: set

    def unexplained(self):
        holding = self.holding - EXPLAINED.keys()
        return {*(f"keyed: {name}" for name in self.keyed), *(f"holds: {name}" for name in holding)}


# What holder_probe.py plants. A protected server has these, and nothing else unexplained.
PLANTED = {
    "keyed: holder_probe.PLANTED_DIGESTS",
    "keyed: planted_lru_cache",
    "holds: holder_probe.PLANTED_TEXTS",
}


class Content:
    """New each time. Each part has a mark of its own."""

    def __init__(self):
        seed = next(_seeds)
        rng = random.Random(seed)
        self.marks = ["".join(rng.choices(string.ascii_lowercase, k=20)) for _ in range(7)]
        self.png = _saved(Image.frombytes("RGB", (56, 56), rng.randbytes(56 * 56 * 3)).save, "PNG")
        embeddings = torch.rand(4, 64, generator=torch.Generator().manual_seed(seed))
        self.embeddings = _saved(lambda file: torch.save(embeddings, file))

    def needles(self):
        middles = [self.png[90:120], base64.b64encode(self.png[90:120])]
        return [*(mark.encode() for mark in self.marks), *middles]

    def image_part(self):
        url = f"data:image/png;base64,{base64.b64encode(self.png).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    def embeddings_part(self):
        return {"type": "prompt_embeds", "data": base64.b64encode(self.embeddings).decode()}

    def requests(self, engine):
        system, user, prompt, tool, argument, field, stop = self.marks
        parts = [{"type": "text", "text": user}, self.image_part()]
        opening = {"role": "system", "content": " ".join([system] * 8)}
        messages = [opening, {"role": "user", "content": parts}]
        function = {"name": tool, "description": tool, "parameters": _schema(argument)}
        tools = [{"type": "function", "function": function}]
        schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": _schema(field)}}
        chat, text = "/v1/chat/completions", [opening, {"role": "user", "content": user}]
        yield chat, {"messages": messages, "tools": tools, "stop": stop}
        yield chat, {"messages": text, "tools": tools, "tool_choice": "required"}
        yield chat, {"messages": text, "response_format": schema}
        yield "/v1/completions", {"prompt": " ".join([prompt] * 8)}
        yield "/v1/messages", {"system": system, "messages": [{"role": "user", "content": user}]}
        yield "/v1/responses", {"instructions": system, "input": user, "store": False}
        yield "/tokenize", {"prompt": prompt}
        if engine == VLLM:
            yield chat_with(*parts, self.embeddings_part())


def chat_with(*parts):
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": parts}]}


def _saved(save, *arguments):
    buffer = io.BytesIO()
    save(buffer, *arguments)
    return buffer.getvalue()


def _schema(name):
    properties = {name: {"type": "string", "pattern": f"^{name}$"}}
    return {"type": "object", "properties": properties, "required": [name]}


@contextlib.contextmanager
def probed_server(folder, engine, protected, python=None, kernels=False):
    """`python` is that of an official vLLM wheel. Without it, this environment's vLLM is forked."""
    admin, model = ManagedServer(folder, 50), write_vision_model(folder / "model")
    config, options = admin.config if protected else None, {}
    if engine == SGLANG:
        command = sglang.forking(sglang.serve_command(_SGLANG_FLAGS, config, model))
        env = sglang.ENV | ONE_THREAD
    elif python:
        command = [python, *serve_command(model, _VLLM_FLAGS, config)[1:]]
        env = NO_KERNELS | ONE_THREAD | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    elif kernels:
        command, env = serve_command(model, _VLLM_FLAGS, config), {}
    else:
        flags = [*_VLLM_FLAGS, "--worker-cls=no_kernels_worker.NoKernelsWorker"]
        command, env = serve_command(model, flags, config), {"PYTHONPATH": NO_KERNELS["PYTHONPATH"]}
        options = {"start_process": WarmProcess}
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as sockets:
        path = os.pathsep.join(filter(None, [_PROBE, env.get("PYTHONPATH")]))
        env = env | {"PYTHONPATH": path, "HOLDER_PROBE_FOLDER": sockets}
        with running(command, admin, _MODEL, env, **options) as server:
            server.engine, server.sockets = engine, Path(sockets)
            server.tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
            yield server


def search(server, requests=Content.requests, key=None, colleagues=False):
    """Each turn's `requests` come from another tenant, unless `key` names one for all.

    With `colleagues` they come from another of its users.
    """

    def send(content):
        sender = key or server.tenants(1)[0]
        user = {"user": os.urandom(8).hex()} if colleagues else {}
        for path, body in requests(content, server.engine):
            limit = "max_output_tokens" if path == "/v1/responses" else "max_tokens"
            response = server.post(path, sender, **body, **user, **{limit: 1})
            assert response.is_success, f"{path}: {response.text}"
        time.sleep(_SETTLE_SECONDS)

    # Caches that are made on first use must exist before they are watched.
    for _ in range(_WARM_UPS):
        send(Content())
    _ask(server, "watch")
    contents = []
    for is_new in _IS_NEW:
        if is_new:
            contents.append(Content())
        send(contents[-1])
        _ask(server, "count_gains")
    marked = contents[0]
    tokens = server.tokenizer.encode(f" {marked.marks[0]}").ids
    answers = _ask(server, "holders", _IS_NEW, [each.hex() for each in marked.needles()], tokens)
    return Found(*(set().union(*each) for each in zip(*answers, strict=True)))


def _ask(server, *question):
    """Every process of the server answers, other than Python's own tracker of semaphores."""
    probed = (int(socket.name) for socket in server.sockets.iterdir())
    leader = psutil.Process(os.getsid(next(filter(psutil.pid_exists, probed))))
    with contextlib.ExitStack() as stack:
        connections = [
            stack.enter_context(Client(str(server.sockets / str(process.pid))))
            for process in (leader, *leader.children(recursive=True))
            if "resource_tracker" not in " ".join(process.cmdline())
        ]
        for connection in connections:
            connection.send(question)
        answers = [connection.recv() for connection in connections]
    assert len(answers) > 1, "the engine's own process was not searched"
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer
    return answers
