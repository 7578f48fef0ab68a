"""What a kind of credential must provide."""

from typing import Protocol

from prefixwall.tenants.principals import Principal


class CredentialError(Exception):
    """A credential of an authenticator's own kind is refused. The client is shown the message."""


class CannotCheckError(CredentialError):
    """The credential may be valid, but what would say so cannot be reached just now."""


class Authenticator(Protocol):
    async def authenticate(self, credential: str) -> Principal | None:
        """The credential's holder, or None if it is not valid or is of another kind.

        It raises `CredentialError` where it can give the client a more useful reason.
        """
