"""The deployment secret, and every key derived from it."""

import hmac
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from prefixwall.errors import PrefixWallError

SECRET_VARIABLE = "PREFIXWALL_SECRET"
SECRET_BYTES = 32
_HOW_TO_MAKE = (
    f"Use at least {SECRET_BYTES} random bytes, such as the output of `openssl rand -hex 32`."
)


@dataclass(frozen=True)
class Secret:
    material: bytes = field(repr=False)

    def derive(self, purpose: str, *parts: str | bytes) -> bytes:
        """32 bytes. Parts are length-prefixed, so no two lists of them give the same input."""
        encoded = (
            part.encode(errors="surrogatepass") if isinstance(part, str) else part
            for part in (purpose, *parts)
        )
        message = b"".join(len(part).to_bytes(4) + part for part in encoded)
        return hmac.digest(self.material, message, "sha256")


def load_secret(config_file: Path, secret_file: Path) -> Secret:
    """The environment takes precedence over the file."""
    if SECRET_VARIABLE in os.environ:
        return _checked(os.fsencode(os.environ[SECRET_VARIABLE]), SECRET_VARIABLE)
    remedy = f" Create it or set {SECRET_VARIABLE}. {_HOW_TO_MAKE}"
    return read_secret(secret_file, f"{config_file}: secret_file", remedy)


def new_secret_text() -> str:
    return secrets.token_hex(SECRET_BYTES) + "\n"


def read_secret(file: Path, named_by: str, remedy: str = "") -> Secret:
    source = f"{named_by}: {file}"
    try:
        return _checked(file.read_bytes(), source)
    except OSError as error:
        raise PrefixWallError(f"{source}: {error.strerror}.{remedy}") from None


def _checked(material: bytes, source: str) -> Secret:
    # The same text must be the same secret in a file and in the environment.
    if material.isascii():
        material = material.strip()
    if len(material) < SECRET_BYTES:
        raise PrefixWallError(
            f"{source}: the secret is only {len(material)} bytes long. {_HOW_TO_MAKE}"
        )
    return Secret(material)
