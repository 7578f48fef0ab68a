"""The error that commands show without a traceback."""


class PrefixWallError(Exception):
    """Something the user can fix. The message names the cause and the remedy, never a secret."""
