"""Closes the gaps in SGLang's own rules for media URLs.

It already checks each redirect, connects to the address that it checked, and refuses proxies.
"""

from collections.abc import Callable
from typing import Any

from prefixwall.engines import public_hosts
from prefixwall.engines.playlists import refuse_playlist


def is_public(_stock: Callable[[Any], bool], address: Any) -> bool:
    """One rule for both engines. SGLang's lets Azure's host agent through."""
    return public_hosts.is_public(str(address))


def fresh_session(get_session: Callable[[], Any]) -> Any:
    """Drops the cookies and connections of the thread's last fetch, which may be another's."""
    session = get_session()
    session.cookies.clear()
    session.close()
    return session


def no_playlist(load: Callable[..., bytes], *args: Any, **options: Any) -> bytes:
    return refuse_playlist(load(*args, **options))


def load_image(load: Callable[[Any], bytes], image: Any) -> bytes:
    """Inkling2's loader would open any path, whatever the flags say."""
    from sglang.srt.multimodal.media_io import get_image_bytes

    return load(get_image_bytes(image) if isinstance(image, str) else image)
