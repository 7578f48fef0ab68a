"""The two-worlds check across config edits: no sequence of them shows a prober the secret.

One customer is the victim, and may arrive by its own key or through three gateways. Under
`isolate` the probers are a crowd of tenants, readers, and a customer of a fourth gateway who
happens to have the victim's name.

Under `selective`, while the config gives the victim `share = "preamble"`, the crowd guesses at its
latest conversation, and at those from before that edit.

Under edits of `scope`, the probers are the victim's colleagues.
"""

import itertools
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from prefixwall.config.keys import Role
from prefixwall.config.schema import SCOPES
from prefixwall.paper.owners import Owners
from prefixwall.tenants.directory import Directory
from tests.engines.without_engine.deployment import DeploymentWithoutEngine
from tests.engines.without_engine.senders import without_its_own_namespace

VICTIMS_GATEWAYS, OTHER_GATEWAY = ["g1", "g2", "g3"], "g4"
CROWD = {f"crowd-{n}": {"share": "prompt" if n % 2 else "preamble"} for n in range(5)}
SHARES = [None, "prompt", "preamble", "preamble"]
SETTINGS = {
    "ledger_tenants": [8, 100],
    "ledger_memory": ["8MiB", "1GiB"],
    "window": ["1h", "24h"],
    "cached_tokens": ["all", "own"],
}
RULES = {
    "group": [None, "first", "second"],
    "sharing": ["full", "full", "read", "none"],
    "scope": ["tenant", "pooled", "user"],
}


def one_of(choices):
    return st.sampled_from([(key, value) for key, values in choices.items() for value in values])


class Edits(RuleBasedStateMachine):
    policy, scope = "isolate", "tenant"

    @initialize(open_sign_up=st.booleans(), victim_is_listed=st.booleans())
    def start(self, open_sign_up, victim_is_listed):
        self.folder = tempfile.TemporaryDirectory()
        # Under open sign-up, gateways' unlisted tenants are readers, and join the probers.
        self.readers = ["reader", *(["guest-1", "guest-2"] if open_sign_up else [])]
        self.prober = "prober"
        tenants = {"prober": {}, "reader": {"sharing": "read"}} | CROWD
        if victim_is_listed:
            tenants["victim"] = {"gateways": VICTIMS_GATEWAYS[:1], "scope": self.scope}
        self.deployment = DeploymentWithoutEngine(
            Path(self.folder.name),
            tenants,
            [*VICTIMS_GATEWAYS, OTHER_GATEWAY],
            engines=2,
            policy=self.policy,
            defaults={"sharing": "read" if open_sign_up else "full", "scope": self.scope},
        )
        self.victim_sends("g1")

    def teardown(self):
        if hasattr(self, "deployment"):
            self.deployment.close()
            self.folder.cleanup()

    def is_listed(self, name):
        return name in self.deployment.live.current.config.tenants

    @rule(via=st.sampled_from([None, *VICTIMS_GATEWAYS]))
    def victim_sends(self, via):
        if via or self.is_listed("victim"):
            # In Ann's conversation, and in system text that is common to the tenant.
            for world, length in itertools.product(range(2), (1, 2)):
                blocks = ["template", f"secret {world}"]
                self.deployment.send("victim", blocks, via, "ann", engine=world, preamble=length)

    @invariant()
    def probers_guess(self):
        probers = [(self.prober, None), ("victim", OTHER_GATEWAY)]
        probers += [(name, OTHER_GATEWAY) for name in self.readers]
        probers += [(name, None) for name in CROWD]
        self.guess(probers, ["template", "secret 0"])

    def guess(self, probers, blocks):
        """A prober can put all of its guess into its system message."""
        for name, via in probers:
            first, second = (
                self.deployment.send(name, blocks, via, "ann", engine=world, preamble=len(blocks))
                for world in range(2)
            )
            assert first == second, "a hit tells the worlds apart"
        first, second = (engine.metrics() for engine in self.deployment.engines)
        assert first == second, "a metric tells the worlds apart"

    @rule(who=st.integers(0, 4), command=st.sampled_from(["rotate", "rotate", "add_key"]))
    def command(self, who, command):
        names = ["victim", self.prober, *self.readers]
        getattr(self.deployment, command)(names[who % len(names)])
        self.victim_sends("g1")

    @rule(of_victim=st.booleans(), change=one_of(RULES), engines_too=st.booleans())
    def change_a_tenant(self, of_victim, change, engines_too):
        """An engine gets a new config later than the API process does."""
        name, (key, value) = "victim" if of_victim else self.prober, change
        if self.is_listed(name):
            value = f"{name}-{value}" if key == "group" and value else value
            self.deployment.set(name, engines_too=engines_too, **{key: value})
            self.victim_sends("g1")

    @rule(group=st.sampled_from(RULES["group"]), engines_too=st.booleans())
    def regroup_the_victim(self, group, engines_too):
        self.change_a_tenant(True, ("group", group), engines_too)

    @rule()
    def rename_the_prober(self):
        with self.deployment.editing() as values:
            values["tenants"][f"{self.prober}x"] = values["tenants"].pop(self.prober)
        self.prober += "x"

    @rule(change=one_of(SETTINGS))
    def change_a_setting(self, change):
        self.deployment.set(**dict([change]))

    @rule(
        table=st.sampled_from(["top", "defaults", "victim", "victim", "prober"]),
        share=st.sampled_from(SHARES),
        engines_too=st.booleans(),
    )
    def change_share(self, table, share, engines_too):
        if table == "top":
            self.deployment.set(share=share, engines_too=engines_too)
        elif table == "defaults":
            with self.deployment.editing(engines_too) as values:
                values["defaults"].pop("share", None)
                values["defaults"].update({"share": share} if share else {})
        else:
            self.change_a_tenant(table == "victim", ("share", share), engines_too)
        self.victim_sends("g1")


class EditsUnderOpen(Edits):
    policy = "open"


class EditsUnderSelective(Edits):
    # Under "tenant" a named user's conversation is never lent, whatever `share` is.
    policy, scope = "selective", "pooled"

    def __init__(self):
        super().__init__()
        self.conversations = itertools.count()
        # Sent under `share = "prompt"`, and not guessed at yet.
        self.exposed = []

    @rule(policy=st.sampled_from(["selective", "selective", "isolate"]))
    def change_the_policy(self, policy):
        self.deployment.set(policy=policy)

    @rule()
    def end_the_window(self):
        self.deployment.end_window()

    @rule(table=st.sampled_from(["top", "defaults", "victim"]))
    def move_to_the_preamble_and_back(self, table):
        """Left to chance, this order of edits and guesses is too rare."""
        for share in ("prompt", "preamble", None):
            self.change_share(table, share, engines_too=True)
            self.probers_guess()

    @invariant()
    def probers_guess(self):
        config = self.deployment.live.current.config
        share = config.tenants.get("victim", config.defaults).share or config.share
        number = next(self.conversations)
        # The opening keeps changing, so that no flag hides the block after it.
        opening, crowd = f"template {number}", [(name, None) for name in CROWD]
        guess = [opening, f"talk {number} 0"]
        if share == "preamble" and number % 2:
            # Planted: the crowd owns it before the victim sends it.
            self.guess(crowd, guess)
        for world in range(2):
            blocks, via = [opening, f"talk {number} {world}"], VICTIMS_GATEWAYS[number % 3]
            self.deployment.send("victim", blocks, via, "ann", engine=world, preamble=1)
        if share == "prompt":
            self.exposed.append(guess)
            return
        self.guess(crowd, guess)
        # Lending stops only once the engines have the edit.
        if self.deployment.engines_are_current:
            while self.exposed:
                self.guess(crowd, self.exposed.pop())


class EditsOfScope(RuleBasedStateMachine):
    """Only while the tenant is `pooled` may its users reach what they sent while it was so."""

    config = ()

    @initialize(scope=st.sampled_from(SCOPES), via=st.sampled_from([None, "g1"]))
    def start(self, scope, via):
        self.folder, self.via, self.sent = tempfile.TemporaryDirectory(), via, []
        self.deployment = DeploymentWithoutEngine(
            Path(self.folder.name), {"acme": {}}, ["g1"], engines=2, **dict(self.config)
        )
        self.change_the_scope(scope, engines_too=True)

    teardown = Edits.teardown

    def is_promised(self, user, scope):
        return scope != "pooled" or self.scope != "pooled"

    @rule(scope=st.sampled_from(SCOPES), engines_too=st.booleans())
    def change_the_scope(self, scope, engines_too):
        self.scope = scope
        self.deployment.set("acme", scope=scope, engines_too=engines_too)
        for user in ("ann", None):
            # The opening keeps changing, so that no flag hides the block after it.
            opening = f"template {len(self.sent)}"
            self.sent.append((user, scope, [opening, "talk 0"]))
            for world in range(2):
                self.send(user, [opening, f"talk {world}"], world, preamble=1)

    @rule()
    def rotate(self):
        self.deployment.rotate("acme")

    @invariant()
    def colleagues_guess(self):
        for user, scope, guess in self.sent[-8:]:
            probers = ["bob", f"user {len(self.sent)}", *([None] if user else [])]
            for prober in probers if self.is_promised(user, scope) else ():
                for preamble in (2, 1):
                    first, second = (self.send(prober, guess, each, preamble) for each in range(2))
                    assert first == second, "a hit tells the worlds apart"
        first, second = (engine.metrics() for engine in self.deployment.engines)
        assert first == second, "a metric tells the worlds apart"

    def send(self, user, blocks, world, preamble):
        return self.deployment.send("acme", blocks, self.via, user, engine=world, preamble=preamble)


class EditsOfScopeWithPreamblesLent(EditsOfScope):
    config = (("policy", "selective"), ("share", "preamble"))


class EditsOfScopeWithPromptsLent(EditsOfScope):
    """The paper's policy lends all but what a named user says under "tenant"."""

    config = (("policy", "selective"),)

    def is_promised(self, user, scope):
        # Lending stops only once the engines have the edit.
        has_stopped = self.scope != "pooled" and self.deployment.engines_are_current
        return (user and scope == "tenant") or (scope == "pooled" and has_stopped)


def explore(examples, machine=Edits):
    # Each step writes and reads a file, so shrinking a failure would take minutes.
    limits = settings(max_examples=examples, stateful_step_count=12, phases=[Phase.generate])
    run_state_machine_as_test(machine, settings=limits)


def test_no_edits_let_a_prober_tell_two_secrets_apart():
    explore(12)


def test_no_edits_show_a_crowd_a_conversation_that_is_limited_to_its_preamble():
    explore(12, EditsUnderSelective)


def _gateways_share_a_namespace(patch):
    stock = Directory.behind_gateway

    def behind_gateway(self, gateway, name):
        one_for_all = stock(self, self.staff(Role.GATEWAY, OTHER_GATEWAY), name)
        return replace(stock(self, gateway, name), namespace_seed=one_for_all.namespace_seed)

    patch.setattr(Directory, "behind_gateway", behind_gateway)


def test_the_same_search_finds_the_secret_under_open():
    with pytest.raises(AssertionError, match="tells the worlds apart"):
        explore(200, EditsUnderOpen)


def test_the_same_search_finds_it_if_gateways_share_a_namespace(monkeypatch):
    _gateways_share_a_namespace(monkeypatch)

    with pytest.raises(AssertionError, match="tells the worlds apart"):
        explore(200)


def _a_tenants_own_share_is_ignored(patch):
    patch.setattr(Directory, "is_preamble_only", lambda self, _: self.config.share == "preamble")


def _a_tightening_goes_unnoticed(patch):
    patch.setattr(Owners, "take_tightened", lambda *_: [])


@pytest.mark.parametrize("fault", [_a_tenants_own_share_is_ignored, _a_tightening_goes_unnoticed])
def test_the_same_search_finds_each_fault_in_share(fault, monkeypatch):
    fault(monkeypatch)

    with pytest.raises(AssertionError, match="tells the worlds apart"):
        explore(200, EditsUnderSelective)


SCOPE_EDITS = [EditsOfScope, EditsOfScopeWithPreamblesLent, EditsOfScopeWithPromptsLent]


@pytest.mark.parametrize("machine", SCOPE_EDITS)
def test_no_edits_of_scope_show_users_a_colleagues_secret(machine):
    explore(6, machine)


@pytest.mark.parametrize("machine", SCOPE_EDITS)
def test_the_same_search_finds_it_while_the_tenant_is_pooled(machine, monkeypatch):
    monkeypatch.setattr(
        machine, "is_promised", lambda self, _, then: then == self.scope == "pooled"
    )

    with pytest.raises(AssertionError, match="tells the worlds apart"):
        explore(200, machine)


@pytest.mark.parametrize("label", ["common", "pooled"])
@pytest.mark.parametrize("machine", SCOPE_EDITS[:2])
def test_the_same_search_finds_it_if_a_namespace_is_the_tenants_own(machine, label, monkeypatch):
    without_its_own_namespace(monkeypatch, label)

    with pytest.raises(AssertionError, match="tells the worlds apart"):
        explore(200, machine)


def test_the_same_search_finds_it_if_lending_outlasts_pooled(monkeypatch):
    _a_tightening_goes_unnoticed(monkeypatch)

    with pytest.raises(AssertionError, match="tells the worlds apart"):
        explore(200, EditsOfScopeWithPromptsLent)
