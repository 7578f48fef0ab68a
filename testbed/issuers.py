"""Signs tokens, and serves their keys as a provider would. Faults need this mock."""

import contextlib
import functools
import json
import threading
import time

import httpx
import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from testbed.loopback import listening

AUDIENCE = "llm"
# Keys as other services make them. Those with two dots must not be taken for tokens.
KEY_SHAPES = (
    "sk-proj-Zx8_kQ2m-Lw9vB4nT7yHc1dF",
    "3f2b8c1e-9a47-4d65-b0e3-7c5a1d9f8e24",
    "9f8e7d6c5b4a39281706f5e4d3c2b1a0.Qm4xT7yHc1dFZx8k",
    "SG.kQ2mLw9vB4nT7yHc.c1dFZx8kQ2mLw9vB4nT7",
    "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhY21lIn0.Zx8kQ2mLw9vB4nT7yHc1dF",
    "q+9/Zx8kQ2mLw9vB4nT7yHc1dF==",
    "17|Zx8kQ2mLw9vB4nT7yHc1dF:v2",
)
_CURVES = {"ES256": ec.SECP256R1, "ES384": ec.SECP384R1, "ES512": ec.SECP521R1}


@functools.cache
def _rsa_key(bits):
    """One for each size, as they are slow to make."""
    return rsa.generate_private_key(65537, bits)


class Signer:
    def __init__(self, kid="one", algorithm="ES256", bits=2048):
        self.kid, self.algorithm = kid, algorithm
        if algorithm in _CURVES:
            self.key = ec.generate_private_key(_CURVES[algorithm]())
        elif algorithm in ("EdDSA", "Ed25519"):
            self.key = ed25519.Ed25519PrivateKey.generate()
        else:
            self.key = _rsa_key(bits)

    def jwk(self, private=False, **members):
        key = self.key if private else self.key.public_key()
        jwk = jwt.get_algorithm_by_name(self.algorithm).to_jwk(key, as_dict=True)
        # oidc-provider refuses a key with this member.
        jwk.pop("key_ops", None)
        return jwk | ({"kid": self.kid} if self.kid else {}) | members

    def sign(self, issuer, header=None, **claims):
        """A claim of None is left out."""
        claims = {"iss": issuer, "aud": AUDIENCE, "exp": int(time.time()) + 600} | claims
        payload = json.dumps({name: value for name, value in claims.items() if value is not None})
        header = ({"kid": self.kid} if self.kid else {}) | (header or {})
        return jwt.api_jws.encode(payload.encode(), self.key, self.algorithm, header)


def write_keys(path, *jwks):
    staged = path.with_suffix(".new")
    staged.write_text(json.dumps({"keys": jwks}))
    staged.replace(path)


class MockProvider:
    """`answers` overrides the answer for a path. While `gate` is closed, every request hangs."""

    def __init__(self):
        self.url = None
        self.signers = [Signer()]
        self.requests = []
        self.answers = {}
        self.gate = threading.Event()
        self.gate.set()

    @property
    def key_fetches(self):
        return sum(request.url.path == "/keys" for request in self.requests)

    def token(self, **claims):
        return self.signers[0].sign(self.url, **{"org": "acme"} | claims)

    def __call__(self, request):
        self.requests.append(request)
        self.gate.wait(30)
        documents = {
            "/.well-known/openid-configuration": {
                "issuer": self.url,
                "jwks_uri": f"{self.url}/keys",
            },
            "/keys": {"keys": [signer.jwk() for signer in self.signers]},
        }
        path = request.url.path
        usual = httpx.Response(200 if path in documents else 404, json=documents.get(path))
        return self.answers.get(path, usual)


@contextlib.contextmanager
def mock_provider():
    provider = MockProvider()
    with listening(provider) as provider.url:
        try:
            yield provider
        finally:
            provider.gate.set()
