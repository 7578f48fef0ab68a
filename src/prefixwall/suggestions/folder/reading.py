"""Finds and reads a folder's files: entries as TOML, and request bodies as JSON."""

import re
from pathlib import Path
from typing import NamedTuple

from prefixwall.approvals.bodies import texts_of
from prefixwall.config.publications import MAX_PUBLICATION_BYTES, Publication, read_publication
from prefixwall.errors import PrefixWallError
from prefixwall.suggestions.folder.entry_file import Approval, load


class Listing(NamedTuple):
    files: list[Path]
    # Subfolders, and files of other kinds.
    unread: list[Path]


def list_folder(folder: Path) -> Listing:
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise PrefixWallError(f"{folder}: {error.strerror}.") from None
    listing = Listing([], [])
    for path in paths:
        is_read = path.suffix.lower() in (".toml", ".json")
        (listing.files if is_read else listing.unread).append(path)
    return listing


def read_file(file: Path) -> list[Approval]:
    """A body may have several raw prompts."""
    if file.suffix.lower() == ".json":
        publication = read_publication(file)
        if "for" in publication.body:
            raise PrefixWallError(
                f"{file}: a request body is for everyone. `for` needs a *.toml file."
            )
        if not (texts := texts_of(publication.route, publication.body)):
            raise PrefixWallError(f"{file}: it does not begin with text.")
        _check_roles(publication)
        return [Approval(text) for text in dict.fromkeys(texts)]
    try:
        if file.stat().st_size > MAX_PUBLICATION_BYTES:
            raise PrefixWallError("larger than the 32 MiB that an entry may have.")
        return [load(file.read_text("utf-8-sig"))]
    except OSError as error:
        raise PrefixWallError(f"{file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise PrefixWallError(f"{file}: not UTF-8 text. Save it as UTF-8.") from None
    except PrefixWallError as error:
        raise PrefixWallError(f"{file}: {error}") from None


def _check_roles(publication: Publication) -> None:
    """No engine reads the body here, and a turn of a misspelled role would match no request."""
    turns = publication.body.get("messages") or publication.body.get("input")
    for turn in turns if isinstance(turns, list) else ():
        role = turn.get("role", "user") if isinstance(turn, dict) else "user"
        if not re.fullmatch(r"[a-z_]+", str(role)):
            raise PrefixWallError(
                f'{publication.file}: {role!r:.40} is not a role. Write one such as "system".'
            )
