"""The upstream's URL."""

from dataclasses import dataclass

import httpx

from prefixwall.errors import PrefixWallError


@dataclass(frozen=True)
class Address:
    # Without /v1, since clients' paths bring their own.
    root: str
    host: str
    # Only TLS is sent through HTTPS_PROXY, so that a proxy never sees a key or a salt.
    uses_tls: bool

    @classmethod
    def parse(cls, text: str) -> "Address":
        try:
            url = httpx.URL(text)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
            raise PrefixWallError("--upstream must be a URL such as http://127.0.0.1:8000.")
        if url.userinfo or url.query or url.fragment:
            raise PrefixWallError(
                "--upstream takes no password, query or fragment. Name the key with key_env or "
                "key_file under [upstream] in the config."
            )
        return cls(str(url).rstrip("/").removesuffix("/v1"), url.host, url.scheme == "https")
