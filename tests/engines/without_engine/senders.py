"""The ways in which a tenant's chat reaches a server: by a key, a token or `prefixwall gateway`."""

import json

from starlette.datastructures import Headers

from prefixwall.approvals.bodies import CHAT
from prefixwall.config.keys import Role
from prefixwall.config.schema import DEFAULT_TENANT_HEADER, Config
from prefixwall.config.secret import Secret
from prefixwall.gateway.calls import Incoming
from prefixwall.gateway.upstreams.own_server import OwnServer
from prefixwall.tenants.directory import Directory
from testbed.issuers import AUDIENCE, Signer, write_keys
from tests.engines.chat_bodies import body
from tests.tenants.token_worlds import ISSUER

_SIGNER = Signer()


def chat(system, turns, user=None, **fields):
    return body("chat", system, turns, **fields, **({"user": user} if user else {}))


def issuers(folder, **table):
    """The config's table, for the tokens of `token_holder`."""
    write_keys(folder / "keys.json", _SIGNER.jwk())
    claims = {"tenant_claim": "org", "user_claim": "sub", "jwks_file": "keys.json"}
    return {"login": {"issuer": ISSUER, "audience": AUDIENCE} | claims | table}


def token_holder(server, tenant, user):
    token = _SIGNER.sign(ISSUER, org=tenant, sub=user)
    return server.finish(server.live.current.directory.authenticate(token))


class Gateway:
    """It has a config and a secret of its own. The server must list a gateway named "edge"."""

    def __init__(self, server, **tenants):
        self._server, self._upstream = server, OwnServer(None, DEFAULT_TENANT_HEADER)
        self.configure(**tenants)

    def configure(self, **tenants):
        self._directory = Directory(Config.model_validate({"tenants": tenants}), Secret(b"g" * 32))

    def post(self, tenant, body):
        server, directory, raw = self._server, self._directory, json.dumps(body).encode()
        request = Incoming(directory, directory.listed(tenant), f"POST {CHAT}", Headers(), raw)
        outgoing = server.finish(self._upstream.rewrite(request))
        edge = server.live.current.directory.staff(Role.GATEWAY, "edge")
        return server.post(edge, json.loads(outgoing.content), headers=outgoing.headers)


def without_its_own_namespace(patch, label):
    """Gives "common" or "pooled" the namespace of the requests that name no user."""
    stock = Secret.derive

    def derive(secret, purpose, *parts):
        if purpose != label:
            return stock(secret, purpose, *parts)
        seed, *moves = parts
        for move in moves:
            seed = stock(secret, move, seed)
        return seed

    patch.setattr(Secret, "derive", derive)
