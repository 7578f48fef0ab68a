"""Runs npm's `oidc-provider`, a real OpenID provider. It needs Node.js and npm."""

import contextlib
import json
import shutil
import subprocess
from pathlib import Path

import httpx

from prefixwall.lab.local_server import free_port
from testbed.environments import Environment
from testbed.gateways import HTTP, wait_for
from testbed.issuers import AUDIENCE

RELEASE = "9.16.1"


def _script():
    """Beside the package, where Node.js looks for it."""
    folder = Environment(f"oidc-provider-{RELEASE}").folder
    if not (folder / "package-lock.json").exists():
        quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"]
        install = ["npm", "install", "--prefix", folder, *quiet, f"oidc-provider@{RELEASE}"]
        subprocess.run(install, check=True)
    return shutil.copy(Path(__file__).with_suffix(".mjs"), folder)


class RealProvider:
    """`claims` maps each client's name to the extra claims of its tokens."""

    def __init__(self, folder, claims):
        self._folder, self._claims, self._port = folder, claims, free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    @contextlib.contextmanager
    def running(self, *signers):
        """It publishes the keys of all `signers`, and signs with the first."""
        settings = self._folder / "provider.json"
        keys = [signer.jwk(private=True, alg=signer.algorithm) for signer in signers]
        settings.write_text(json.dumps({"port": self._port, "keys": keys, "claims": self._claims}))
        with subprocess.Popen(["node", _script(), settings]) as process:
            try:
                wait_for(lambda: process.poll() is not None or self._answers())
                assert process.poll() is None, "the provider has ended"
                yield
            finally:
                process.terminate()

    def token(self, client, audience=AUDIENCE, scope="mail llm"):
        form = {"grant_type": "client_credentials", "resource": f"urn:api:{audience}"}
        form |= {"scope": scope}
        reply = HTTP.post(f"{self.url}/token", data=form, auth=(client, f"secret of {client}"))
        assert reply.is_success, reply.text
        return reply.json()["access_token"]

    def _answers(self):
        with contextlib.suppress(httpx.TransportError):
            return HTTP.get(f"{self.url}/jwks").is_success
