"""A simulated endpoint with a prefix cache, made-up latencies and faults to order."""

import hashlib
import itertools
import json
import random
from collections import defaultdict

import httpx

from prefixwall.audit.endpoint.client import Wire
from prefixwall.audit.runner import run_audit
from prefixwall.audit.settings import AuditSettings

VICTIM, PROBER = "sk-victim-secret", "sk-prober-secret"
EXTRAS = ("sk-extra-one", "sk-extra-two", "sk-extra-three")
BLOCK = 16
ANSWER_FIELDS = {
    "/v1/completions": "choices",
    "/v1/chat/completions": "choices",
    "/v1/responses": "output",
    "/v1/messages": "content",
    "/v1/embeddings": "data",
    "/invocations": "choices",
}


def by_key(key, path, body):
    return key


def pooled(key, path, body):
    return "everyone"


def openai_usage(total, cached):
    return {"usage": {"prompt_tokens": total, "prompt_tokens_details": {"cached_tokens": cached}}}


def no_usage(total, cached):
    return {}


def error(status, message="refused", **headers):
    return httpx.Response(status, json={"error": {"message": message}}, headers=headers)


def words_in(value):
    if isinstance(value, dict):
        value = [value[name] for name in ("content", "text", "output") if name in value]
    if isinstance(value, list):
        return [word for item in value for word in words_in(item)]
    return value.split()


class Endpoint:
    """`namespace` says whose cache a request uses; `fault` may answer in the endpoint's place."""

    def __init__(
        self,
        namespace=by_key,
        *,
        usage=openai_usage,
        noise_ms=1,
        ms_per_token=1,
        fault=lambda request: None,
        keyless=(),
        metrics_for=(),
        store=None,
        models=("small",),
    ):
        self.namespace, self.usage, self.fault = namespace, usage, fault
        self.noise_ms, self.ms_per_token = noise_ms, ms_per_token
        self.keyless, self.metrics_for, self.store = keyless, metrics_for, store
        self.models = models
        self.now, self.hit_tokens, self.prompt_tokens = 0.0, 0, 0
        self.requests, self.waits, self.stored = [], [], {}
        self.senders = defaultdict(set)
        self.rng = random.Random(1)

    def __call__(self, request):
        self.requests.append(request)
        if response := self.fault(request):
            return response
        path, key = request.url.path, key_of(request)
        if path.rstrip("/") == "/metrics" and key in self.metrics_for:
            counter = f'vllm:prefix_cache_hits_total{{engine="0"}} {self.hit_tokens}'
            return httpx.Response(200, text=f"# TYPE vllm:prefix_cache_hits counter\n{counter}\n")
        if key not in {VICTIM, PROBER, *EXTRAS} and path not in self.keyless:
            return error(401, f"Incorrect key: {key}")
        if path == "/v1/models" and self.models:
            return httpx.Response(200, json={"data": self.cards(key)})
        if path in ANSWER_FIELDS:
            return self.generate(key, path, json.loads(request.content))
        name = path.removeprefix("/v1/responses/")
        if self.may_open(key, name, "fetch"):
            if request.method == "DELETE":
                del self.stored[name]
            return httpx.Response(200, json={"id": name})
        return error(404)

    def cards(self, key):
        return [{"id": name} for name in self.models]

    def may_open(self, key, name, how):
        return name in self.stored and (self.stored[name][0] == key or how in self.store)

    def generate(self, key, path, body):
        if body["model"] not in (self.models or ["small"]):
            return error(404, "The model does not exist.")
        words = self.render(body)
        if self.store is not None and (previous := body.get("previous_response_id")):
            if not self.may_open(key, previous, "continue"):
                return error(404)
            words = self.stored[previous][1] + words
        cached = self.look_up(self.namespace(key, path, body), words)
        self.hit_tokens += cached
        self.prompt_tokens += len(words)
        prefill_ms = (len(words) - cached) * self.ms_per_token
        self.now += (20 + prefill_ms + self.rng.uniform(0, self.noise_ms)) / 1000
        name = f"resp_{len(self.requests)}"
        if body.get("store") and self.store is not None:
            self.stored[name] = (key, words)
        answer = {"id": name, ANSWER_FIELDS[path]: [{}], **self.usage(len(words), cached)}
        if body.get("stream"):
            return httpx.Response(200, text=f"data: {json.dumps(answer)}\n\ndata: [DONE]\n\n")
        return httpx.Response(200, json=answer)

    def render(self, body):
        return words_in(body.get("prompt") or body.get("messages") or body["input"])

    def look_up(self, namespace, words):
        cached = 0
        for key in block_keys(words) if namespace else ():
            cached += BLOCK * (namespace in self.senders[key])
            self.senders[key].add(namespace)
        return cached

    def sleep(self, seconds):
        self.waits.append(seconds)
        self.now += seconds


class Templated(Endpoint):
    """Has a chat template, and shows it on /tokenize. Each word is a token."""

    # The whole blocks of system text in the request that was rendered last.
    preamble = 0

    def __call__(self, request):
        if request.url.path in ("/tokenize", "/detokenize") and not self.fault(request):
            body = json.loads(request.content)
            tokens = body.get("tokens") or self.render(body)
            return httpx.Response(200, json={"tokens": tokens, "prompt": " ".join(tokens)})
        return super().__call__(request)

    def render(self, body):
        self.preamble = 0
        if "messages" not in body:
            return ([] if "prompt" in body else ["<user>"]) + super().render(body)
        turns = [[f"<{turn['role']}>", *words_in(turn)] for turn in body["messages"]]
        if turns[0][0] == "<system>":
            self.preamble = len(turns[0]) // BLOCK
        return [*itertools.chain(*turns)]


def block_keys(words):
    keys, chain = [], hashlib.sha256()
    for stop in range(BLOCK, len(words), BLOCK):
        chain.update(" ".join(words[stop - BLOCK : stop]).encode())
        keys.append(chain.digest())
    return keys


def key_of(request):
    return request.headers.get("authorization", "").removeprefix("Bearer ") or None


class Transcript:
    def __init__(self, on_say=lambda message: None):
        self.say = on_say

    def show(self, *_):
        pass


def audit(endpoint, *only, progress=None, seed=0, **changes):
    usual = {"victim_key": VICTIM, "prober_key": PROBER, "prompt_tokens": 160}
    settings = AuditSettings(url="http://127.0.0.1", only=only, **(usual | changes))
    wire = Wire(httpx.MockTransport(endpoint), lambda: endpoint.now, endpoint.sleep)
    return run_audit(settings, progress or Transcript(), wire, random.Random(seed))


def verdicts(report):
    return {check.name: check.verdict for check in report.checks}


def reuse(check):
    return {level.name: level.reuse for level in check.levels}


def samples_taken(check):
    return len(check.levels[0].comparisons[0].hit_trials)
