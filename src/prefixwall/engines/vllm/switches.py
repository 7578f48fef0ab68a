"""How a vLLM command line switches PrefixWall on, and which releases it knows."""

import os

SALT_ONLY_VARIABLE = "PREFIXWALL_SALT_ONLY"
MIDDLEWARE = "prefixwall.middleware.PrefixWall"
PLUGIN = "prefixwall"

OLDEST_SUPPORTED, NEWEST_SUPPORTED = (0, 32), (0, 36)
# Earlier releases lose or confuse salts on some paths.
OLDEST_WITH_SOUND_SALTS = (0, 31)


def salt_only() -> bool:
    return os.environ.get(SALT_ONLY_VARIABLE) == "1"
