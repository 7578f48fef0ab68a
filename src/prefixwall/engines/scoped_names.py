"""Names for the entries of an API process's caches, which only one cache scope can arrive at."""

import hmac
import os

from prefixwall.http.caller import current_caller


def scoped_name(name: str) -> str:
    """64 hex digits. With no caller they are new each time, so nothing is reused."""
    caller = current_caller.get()
    scope = caller.requester.namespace if caller else os.urandom(16)
    return hmac.digest(scope, name.encode(errors="surrogatepass"), "sha256").hex()
