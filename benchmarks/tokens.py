"""What it costs to authenticate a token, on first use and after, against an API key.

./run python -m benchmarks.tokens
"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from starlette.datastructures import Headers

from prefixwall.config.keys import digest, new_key
from prefixwall.config.schema import Config
from prefixwall.config.secret import Secret
from prefixwall.http.credentials import authenticate
from prefixwall.tenants.directory import Directory
from testbed.issuers import AUDIENCE, Signer, write_keys

ISSUER = "https://login.example.com"
ROUNDS, CREDENTIALS = 15, 200


async def seconds_each(directory: Directory, credentials: list[str]) -> float:
    """From a request's headers to its principal, in this thread's processor time."""
    requests = [Headers({"authorization": f"Bearer {each}"}) for each in credentials]
    start = time.thread_time()
    for headers in requests:
        await authenticate(directory, headers)
    return (time.thread_time() - start) / len(requests)


async def measure(algorithm: str, key_file: Path) -> None:
    signer, keys = Signer(algorithm=algorithm), [new_key() for _ in range(CREDENTIALS)]
    write_keys(key_file, signer.jwk())
    table = {"issuer": ISSUER, "audience": AUDIENCE, "tenant_claim": "org", "user_claim": "sub"}
    config = {
        "tenants": {f"t{number}": {"keys": [digest(key)]} for number, key in enumerate(keys)},
        "issuers": {"login": table | {"jwks_file": key_file, "require": {"scope": "llm"}}},
    }
    directory = Directory(Config.model_validate(config), Secret(b"s" * 32))
    rounds = []
    for turn in range(ROUNDS):
        tokens = [
            signer.sign(ISSUER, org=f"org_{n}", sub=f"u{turn}", scope="llm")
            for n in range(CREDENTIALS)
        ]
        rounds.append([await seconds_each(directory, each) for each in (keys, tokens, tokens)])
    key, first, repeat = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{algorithm}, {len(tokens[0])} characters: an API key takes {key * 1e6:.1f} µs; a token "
        f"{first / key:.0f} times that on first use, and {repeat / key:.1f} times on a repeat"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in ("RS256", "ES256"):
            asyncio.run(measure(name, Path(folder) / "keys.json"))
