"""Keeps playlists from FFmpeg, which would open the files and URLs that they name."""

# FFmpeg goes by content, not by the type that a request claims, and skips tags at the start.
_MARKS = (b"ffconcat version", b"#extm3u", b"dash:profile", b"profile:dash")


def refuse_playlist(media: bytes) -> bytes:
    """Both engines answer a `ValueError` as the client's fault."""
    lowered = media.lower()
    if any(mark in lowered for mark in _MARKS):
        raise ValueError("Send the media itself, not a playlist.")
    return media
