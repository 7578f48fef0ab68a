"""Reads an issuer's key set from its file, its URL or its discovery document."""

import asyncio
import json
import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from prefixwall.config.issuers import check_key_url, is_loopback
from prefixwall.config.schema import Issuer

FETCH_SECONDS = 5.0
MAX_DOCUMENT_BYTES = 512 * 2**10


class KeySourceError(Exception):
    """The message is for the operator. It quotes no URL, file or answer, which can hold secrets."""


@dataclass(frozen=True)
class KeySource:
    """All that decides which keys an issuer has. While it stays equal, known keys are kept."""

    issuer: str
    url: str | None
    file: Path | None
    ca_file: Path | None
    bearer_file: Path | None

    @classmethod
    def of(cls, table: Issuer, folder: Path) -> "KeySource":
        files = (table.jwks_file, table.ca_file, table.bearer_file)
        return cls(table.issuer, table.jwks_url, *(file and folder / file for file in files))

    def read(self) -> list[object]:
        """The members of the key set. It blocks, so it needs a thread of its own."""
        if self.file:
            key_set = _parse(_read_file(self.file, "jwks_file"), "jwks_file")
        else:
            key_set = asyncio.run(self._fetch())
        if not isinstance(members := key_set.get("keys"), list):
            raise KeySourceError('the key set has no list of "keys"')
        return members

    async def _fetch(self) -> dict[str, Any]:
        try:
            # One limit for all of it, as a server can drag an answer out byte by byte.
            async with asyncio.timeout(FETCH_SECONDS):
                return await self._get(self.url or await self._discover(), "the key set")
        except TimeoutError:
            raise KeySourceError(f"the provider took over {FETCH_SECONDS:g} seconds") from None

    async def _discover(self) -> str:
        address = f"{self.issuer.removesuffix('/')}/.well-known/openid-configuration"
        document = await self._get(address, "the discovery document")
        if document.get("issuer") != self.issuer:
            raise KeySourceError(
                "the discovery document names another issuer. They must match to the letter, and "
                "in a final slash"
            )
        try:
            url = check_key_url(str(document.get("jwks_uri")))
        except ValueError as error:
            raise KeySourceError(f"jwks_uri in the discovery document: {error}") from None
        if is_loopback(url) and not is_loopback(self.issuer):
            raise KeySourceError("the discovery document of a remote issuer points to loopback")
        return url

    async def _get(self, url: str, what: str) -> dict[str, Any]:
        """Follows no redirect and unpacks nothing, so the checks of address and size hold."""
        headers = {"accept-encoding": "identity"} | self._authorization()
        body = bytearray()
        try:
            async with (
                httpx.AsyncClient(
                    verify=self._tls(), trust_env=not is_loopback(url), timeout=None
                ) as client,
                client.stream("GET", url, headers=headers) as response,
            ):
                if response.status_code != 200:
                    raise KeySourceError(f"{what} came with status {response.status_code}")
                async for piece in response.aiter_raw():
                    body += piece
                    if len(body) > MAX_DOCUMENT_BYTES:
                        break
        except httpx.HTTPError as error:
            cause = type(error).__name__
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                cause = "its certificate is not trusted; see ca_file"
            raise KeySourceError(f"{what} could not be fetched ({cause})") from None
        return _parse(bytes(body), what)

    def _tls(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self.ca_file)
        except OSError:
            raise KeySourceError("ca_file cannot be read as PEM certificates") from None

    def _authorization(self) -> dict[str, str]:
        """Read each time, since Kubernetes replaces the file."""
        if not self.bearer_file:
            return {}
        bearer = _read_file(self.bearer_file, "bearer_file").strip()
        if not re.fullmatch(rb"[!-~]+", bearer):
            raise KeySourceError("bearer_file must hold one token and nothing else")
        return {"authorization": f"Bearer {bearer.decode()}"}


def _read_file(path: Path, what: str) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_DOCUMENT_BYTES + 1)
    except OSError as error:
        raise KeySourceError(f"{what}: {error.strerror}") from None


def _parse(raw: bytes, what: str) -> dict[str, Any]:
    if len(raw) > MAX_DOCUMENT_BYTES:
        raise KeySourceError(f"{what} is larger than {MAX_DOCUMENT_BYTES // 2**10} KiB")
    try:
        document = json.loads(raw)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise KeySourceError(f"{what} is not a JSON object: see {place}") from None
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise KeySourceError(f"{what} is not a JSON object")
    return document
