"""Names for cache scopes that an upstream may see. They reveal neither tenant nor namespace."""

import base64

from prefixwall.config.secret import Secret
from prefixwall.core.rule import Requester


def salt_for(secret: Secret, requester: Requester) -> str:
    return as_text(secret.derive("upstream salt", requester.namespace))


def as_text(digest: bytes) -> str:
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")
