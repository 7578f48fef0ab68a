"""A deployment that trusts one issuer, with no server around it."""

import asyncio

import pytest
import tomlkit
from starlette.datastructures import Headers

from prefixwall.http.credentials import authenticate
from prefixwall.http.refusals import RefusedError
from prefixwall.tenants.deployment import LiveDeployment
from testbed.gateways import wait_for
from testbed.issuers import AUDIENCE

ISSUER = "https://login.example"


class World:
    def __init__(self, folder, top=None, **table):
        self.path = folder / "prefixwall.toml"
        (folder / "prefixwall.secret").write_text("s" * 32)
        self.table = {"issuer": ISSUER, "audience": AUDIENCE, "tenant_claim": "org"} | table
        self._write({"issuers": {"login": self.table}} | (top or {}))
        self.live = LiveDeployment(self.path)

    @property
    def directory(self):
        return self.live.current.directory

    def edit(self, top=None, **table):
        self._write({"issuers": {"login": self.table | table}} | (top or {}))
        self.wait_for_reload()

    def wait_for_reload(self):
        before = self.live.current
        self.poll_until(lambda: self.live.current is not before)

    def poll_until(self, condition):
        wait_for(lambda: self.live.poll() or condition())

    async def ask(self, token):
        """The principal, or the refusal."""
        try:
            return await authenticate(self.directory, Headers({"authorization": f"Bearer {token}"}))
        except RefusedError as refusal:
            return refusal

    def holder(self, token):
        outcome = asyncio.run(self.ask(token))
        if isinstance(outcome, RefusedError):
            pytest.fail(outcome.message)
        return outcome

    def refusal(self, token):
        outcome = asyncio.run(self.ask(token))
        assert isinstance(outcome, RefusedError)
        return f"{outcome.status} {outcome.message}"

    def status(self, token):
        return getattr(asyncio.run(self.ask(token)), "status", 200)

    def _write(self, values):
        staged = self.path.with_suffix(".new")
        staged.write_text(tomlkit.dumps(values))
        staged.replace(self.path)
