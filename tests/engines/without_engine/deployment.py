"""A server with no model: the real file, directory, guard, API half and engine halves.

A prompt is a sequence of names, each of which stands for one of the catalogue's blocks. A chat
goes through the guard and a front end's template. Nothing follows the config or the date by itself,
so a test says when the server catches up.
"""

import asyncio
import contextlib
import functools
import hashlib
import itertools
from pathlib import Path
from typing import NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse

from prefixwall.approvals import rows
from prefixwall.approvals.bodies import CHAT, Form, Sent, texts_of
from prefixwall.approvals.digests import PrefixDigests, entry_id, pack
from prefixwall.approvals.entries import BLOCK_TOKENS, DENY_BODY, Owner
from prefixwall.approvals.text import SYSTEM, Part, Text
from prefixwall.config.editing import edit, rotate_namespace
from prefixwall.config.keys import Role
from prefixwall.config.publications import Publication
from prefixwall.core.settings import EngineSettings
from prefixwall.core.stamps import Stamper
from prefixwall.engines.api_half import ApiHalf, in_process_client
from prefixwall.engines.catalogue_link import Prompt, ServedModel
from prefixwall.engines.engine_half import EngineHalf
from prefixwall.engines.hooked import HookedAdapter
from prefixwall.engines.vllm.adapter import GUARD_RULES
from prefixwall.http.caller import Caller, current_caller
from prefixwall.http.publishing import send_publication
from prefixwall.http.routes import RANK_HEADER, route_path
from prefixwall.lab.cache_model import CacheModel
from prefixwall.pool.tending import Report
from prefixwall.store.tables import entries
from prefixwall.suggestions.review import Review
from prefixwall.tenants.deployment import LiveDeployment
from testbed.configs import add_key
from tests.engines.without_engine.letters import Letters, text_of

MODEL = "model"
# The table of a tenant that reads what others share, and never has a block of its own.
NEWCOMER = {"sharing": "read", "scope": "user"}
_NOT_COUNTS = ("instance", "decisions", "decision_seconds")


def prompt_of(blocks, model=MODEL):
    """Any other model's name is that of an adapter."""
    return Prompt([*f"{text_of(blocks)}.".encode()], "" if model == MODEL else model)


def with_preamble(blocks):
    """What a request says whose system text is these blocks."""
    return Sent(Text((Part(SYSTEM, text_of(blocks)),)), Form()) if blocks else None


class Engine:
    """The real engine half, over the model of a cache."""

    def __init__(self, block_tokens=BLOCK_TOKENS, capacity=None):
        self.block_tokens, self.half = block_tokens, None
        self._given_capacity = capacity
        self.cache, self._capacity = CacheModel(capacity), capacity or 1000
        # The last request's.
        self.admission = None
        # The room for pins, what each has offered, what each keeps, and each call's chores.
        self.pin_tokens, self.offers, self.pinned, self.chores = 10**6, {}, {}, []
        self.pool_fault = ""

    def configure(self, settings):
        settings = msgspec.json.decode(msgspec.json.encode(settings), type=EngineSettings)
        if self.half:
            self.half.configure(settings)
        else:
            self.half = EngineHalf(settings, self.block_tokens, self._capacity)

    def serve(self, signed, request_id, prompt):
        """The hit, in the engine's blocks."""
        half, size, tokens = self.half, self.block_tokens, prompt.tokens
        ends = range(size, len(tokens) + 1, size)
        keys = [
            hashlib.sha256(prompt.adapter.encode() + pack(tokens[:end])).digest() for end in ends
        ]
        stamp = half.stamper.verify(signed, request_id)
        admission = half.admit(stamp, keys, len(tokens))
        if stamp.pin and (shared := max(stamp.public_tokens, stamp.common_tokens) // size):
            self.offers[stamp.pin] = shared * size
        stored = half.cipher.seal_prompt(admission.placement, keys)
        hit = self.cache.serve_stored(b"", stored, None).blocks
        half.first_output(admission, hit * size)
        self.admission = admission
        return hit

    def tend(self, chores):
        """It only keeps the accounts of pins. No block is held or removed."""
        self.chores.append(chores)
        if self.pool_fault:
            return Report(fault=self.pool_fault)
        self.offers = {name: self.offers[name] for name in chores.pins if name in self.offers}
        self.pinned, room = {}, self.pin_tokens
        for name, tokens in self.offers.items():
            self.pinned[name] = tokens if tokens <= room else 0
            room -= self.pinned[name]
        return Report(dict(self.pinned), self.pin_tokens)

    def purge(self):
        self.cache, self.offers, self.pinned = CacheModel(self._given_capacity), {}, {}

    def metrics(self):
        return {name: value for name, value in self.half.stats().items() if name not in _NOT_COUNTS}


class Link:
    def __init__(self, engines):
        self.engines, self.is_down, self.computed = engines, False, []

    async def configure(self, settings):
        if self.is_down:
            raise ConnectionError
        self.stamper = Stamper(settings.stamp_key)
        for engine in self.engines:
            engine.configure(settings)

    async def stats(self):
        return [engine.half.stats() if engine.half else {} for engine in self.engines]

    async def purge(self):
        for engine in self.engines:
            engine.purge()
        return True

    async def tend(self, chores):
        if self.is_down:
            raise ConnectionError
        return [engine.tend(chores) for engine in self.engines]

    async def compute(self, caller, tokens):
        self.computed.append(caller.pin)
        for engine in self.engines:
            stamp = await self.stamping.stamp(caller, Prompt(tokens), "pin")
            engine.serve(self.stamper.sign(stamp, "pin"), "pin", Prompt(tokens))


class Adapter(HookedAdapter):
    """A raw request may have a list of prompts. The answer has the last one's hit and tokens."""

    guard_rules = GUARD_RULES

    def __init__(self, link, live, front_end, names):
        super().__init__(self._complete, link, live, front_end.render)
        self.requests, self._front_end, self._names = 0, front_end, names
        self.stamp = None

    async def serve(self, caller, prompt, rank):
        self.requests += 1
        request_id = str(self.requests)
        stamp = self.stamp = await self._stamping.stamp(caller, prompt, request_id)
        signed = self._link.stamper.sign(stamp, request_id)
        engine = self._link.engines[rank]
        hit = engine.serve(signed, request_id, prompt)
        self.counting.watch(caller, prompt, stamp, lambda: hit * engine.block_tokens)
        return hit

    async def _complete(self, scope, receive, send):
        request, route = Request(scope, receive), route_path(scope)
        if route == "/v1/models":
            models = [{"id": name, "parent": None} for name in self._names]
            return await JSONResponse({"data": models})(scope, receive, send)
        body, rank = await request.json(), int(request.headers.get(RANK_HEADER, 0))
        model, prompts, bodies = body.pop("model"), body.get("prompt"), [body]
        if isinstance(prompts, list) and not isinstance(prompts[0], int):
            bodies = [{"prompt": each} for each in prompts]
        answer = JSONResponse({}, 400)
        for each in bodies:
            if tokens := [*await self._front_end.tokens(route, each)]:
                prompt = Prompt(tokens, "" if model in self._names else model)
                hit = await self.serve(current_caller.get(), prompt, rank)
                answer = JSONResponse({"hit": hit, "tokens": tokens})
        return await answer(scope, receive, send)

    def _describe(self, block_tokens):
        return ServedModel(self._names, self._front_end.tokenizer, block_tokens)

    def _attach(self, stamping, counting):
        self._link.stamping = stamping

    async def _prove(self, rank):
        pass


class Answer(NamedTuple):
    # In the engine's blocks.
    hit: int
    # The start of the prompt that was public, and the rest.
    public: str
    private: str


class ApiProcess:
    """One API process of the server that has these engines."""

    def __init__(self, path, engines, front_end=None, names=(MODEL,)):
        self.path, self.engines, self.link = path, engines, Link(engines)
        self.front_end, self.names = front_end or Letters(), names
        self.live = LiveDeployment(path)
        self.adapter = Adapter(self.link, self.live, self.front_end, names)
        self.half = ApiHalf(self.live, self.adapter, None)
        self._runner = asyncio.Runner()
        self.finish(self.half.start())
        self.catalogue_link, self.upkeep = self.adapter._catalogue, self.adapter._upkeep
        self.pinning, self.engines_are_current = self.adapter._pinning, True

    def finish(self, coroutine):
        return self._runner.run(coroutine)

    def close(self):
        self.half.close()
        self._runner.close()

    def reload(self, engines_too=True):
        """Returns what it had to leave out. An engine gets a config later than the guard does."""
        for _ in range(2):
            self.live.poll()
        assert not self.live._watcher.problems
        self.engines_are_current = engines_too
        parts = self.adapter.reconcilers if engines_too else ()
        return [problem for part in parts for problem in self.finish(part(self.live.current))]

    def read_catalogue(self):
        self.catalogue_link.replica.follower.refresh()
        self.finish(self.upkeep.derive())

    def catch_up(self):
        """Does all that a server does in the background within a few seconds."""
        self.finish(self.upkeep.follow_template())
        self.read_catalogue()
        self.finish(self.upkeep.write_down(at_once=True))
        self.read_catalogue()
        self.finish(self.adapter.counting.collect())
        if recorder := self.adapter.counting._recorder:
            # Its thread would race with this.
            recorder.stop()
            recorder.flush()

    def keep_pins(self):
        self.catch_up()
        for step in (self.pinning.tend, self.pinning.compute_absent, self.pinning.write_down):
            self.finish(step())

    def principal(self, name, via=None):
        """Without a gateway, the listed tenant of that name, as its own key would give it."""
        directory = self.live.current.directory
        if via is None:
            return directory.listed(name)
        return directory.behind_gateway(directory.staff(Role.GATEWAY, via), name)

    def let_in(self, principal, user=None):
        requester = self.live.current.directory.requester(principal, user)
        return Caller(principal.name, requester, principal)

    def send(self, name, blocks, via=None, user=None, **options):
        return self.serve(self.let_in(self.principal(name, via), user), blocks, **options)

    def serve(self, caller, blocks, engine=0, preamble=0, model=MODEL):
        caller.sent = with_preamble(blocks[:preamble])
        return self.finish(self.adapter.serve(caller, prompt_of(blocks, model), engine))

    def post(self, sender, body, route=CHAT, model=None, headers=None):
        """Through the guard. `sender` is a principal, or a listed tenant's name."""
        principal = self.principal(sender) if isinstance(sender, str) else sender
        body = body | {"model": model or self.names[0]}
        response = self.finish(self._client(principal).post(route, json=body, headers=headers))
        assert response.status_code == 200, response.text
        tokens, public = response.json()["tokens"], self.adapter.stamp.public_tokens
        decode = self.catalogue_link.served.decode
        return Answer(response.json()["hit"], decode(tokens[:public]), decode(tokens[public:]))

    def publisher(self):
        return self.live.current.directory.staff(Role.PUBLISHER, "publisher")

    def publish(self, prompt, model=None, withdraw=False, pin=None):
        """As `prefixwall publish` does it, with a body or a raw prompt. Returns the receipt."""
        body = as_body(prompt) | {"model": model or self.names[0]}
        publication = Publication(Path("body.json"), body)
        client = self._client(self.publisher())
        return self.finish(send_publication(client, publication, withdraw, pin))

    @contextlib.contextmanager
    def review(self):
        """As an operator's command opens it, over a connection of its own."""
        url, secret = self.catalogue_link.replica.follower.url, self.live.current.directory.secret
        with Review.open(url, secret) as review:
            # No server would answer meanwhile.
            review.wait_for_measures = lambda *_: None
            yield review
        self.read_catalogue()

    def entries(self):
        with self.review() as review:
            return review.entries(with_text=True)

    def approve(self, prompt, **options):
        """Takes a text, a body or a raw prompt. Returns the entry's id."""
        with self.review() as review, review.deciding("operator") as (decider, _):
            return decider.approve(_as_text(prompt), Owner.REVIEW, **options).id

    def deny(self, prompt):
        with self.review() as review, review.deciding("operator") as (decider, _):
            return decider.deny_text(_as_text(prompt), DENY_BODY).id

    def add_token_entry(self, tokens, decision, adapter=""):
        """Writes the whole blocks of these tokens as format 2 did. Returns the entry's id."""
        served = self.catalogue_link.served
        model, blocks = served.base._replace(adapter=adapter), len(tokens) // BLOCK_TOKENS
        ends = [len(served.decode(tokens[: n * BLOCK_TOKENS])) for n in range(blocks + 1)]
        pieces = [served.decode(tokens)[start:end] for start, end in itertools.pairwise(ends)]
        with self.review() as review:
            digests = PrefixDigests(review.key.seed(model), pack(tokens)).joined()
            id, values = entry_id(digests), {"model": review.note_model(model)}
            values |= {"decision": decision, "tokens": blocks * BLOCK_TOKENS}
            values["text"] = review.key.seal(pieces, id) if decision == "approved" else None
            with review.deciding("operator") as (_, connection):
                connection.execute(entries.insert().values(rows.new_row(id, digests, **values)))
        return id

    def _client(self, principal):
        return in_process_client(functools.partial(self.half.guard.serve_as, principal), None)


def as_body(prompt):
    """A string has a block for each character, and a list is of several such prompts."""
    if isinstance(prompt, dict):
        return prompt
    return {"prompt": text_of(prompt) if isinstance(prompt, str) else [*map(text_of, prompt)]}


def _as_text(prompt):
    if isinstance(prompt, Text):
        return prompt
    body = as_body(prompt)
    (text,) = texts_of(Publication(Path(), body).route, body)
    return text


class DeploymentWithoutEngine(ApiProcess):
    """`tenants` maps names to their tables. Each engine is a world of its own. Close it."""

    def __init__(
        self,
        folder,
        tenants=(),
        gateways=(),
        engines=1,
        capacity=None,
        block_tokens=BLOCK_TOKENS,
        front_end=None,
        **settings,
    ):
        add_key(path := folder / "prefixwall.toml", "operator", Role.OPERATOR)
        ids = (f"{number:08}" for number in itertools.count())
        with edit(path) as (values, _):
            values |= settings
            values["tenants"] = {
                name: {"id": next(ids), **rules} for name, rules in dict(tenants).items()
            }
            values["gateways"] = {name: {"keys": []} for name in gateways}
        super().__init__(path, [Engine(block_tokens, capacity) for _ in range(engines)], front_end)

    @contextlib.contextmanager
    def editing(self, engines_too=True):
        with edit(self.path) as (values, _):
            yield values
        self.reload(engines_too)

    def set(self, *names, engines_too=True, **changes):
        """Changes these tenants' tables or, without names, the top level."""
        with self.editing(engines_too) as values:
            for table in [values["tenants"][name] for name in names] or [values]:
                for key, value in changes.items():
                    table.pop(key, None) if value is None else table.update({key: value})

    def end_window(self):
        window = self.live.current.config.window
        self.set(window=1e-6)
        self.set(window=window)

    def rotate(self, name):
        rotate_namespace(self.path, name)
        self.reload()

    def add_key(self, name, **options):
        add_key(self.path, name, **options)
        self.reload()
