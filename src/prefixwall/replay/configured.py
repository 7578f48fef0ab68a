"""What `replay --config` takes from a config: the tenants' rules, and the published prompts."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from prefixwall.config.database import database_url
from prefixwall.config.publications import read_publication
from prefixwall.config.reading import load_config
from prefixwall.config.schema import Config, Tenant
from prefixwall.errors import PrefixWallError
from prefixwall.replay.options import Share
from prefixwall.replay.requests import Prompt
from prefixwall.replay.scopes import Scopes
from prefixwall.replay.segments import SegmentTree
from prefixwall.replay.simulation import Conditions
from prefixwall.replay.timeline import Timeline
from prefixwall.replay.traces.model import RecordError

_PromptsOf = Callable[[dict[str, Any]], list[Prompt]]

_SQLITE = "sqlite:///"


class Configured:
    """Needs no secret, and changes neither the config nor its database."""

    def __init__(self, path: Path, share: Share | None) -> None:
        config = load_config(path)
        self.config = config.model_copy(update={"share": share or config.share})
        self._publications = [read_publication(path.parent / file) for file in config.publish]
        self._path = path
        self._listed = _stored_tenants(path, database_url(config.database, path)) | config.tenants
        self.notes: list[str] = []

    def conditions(self, timeline: Timeline, prompts_of: _PromptsOf) -> Conditions:
        """Adds the published prompts to the timeline's tree."""
        config, tenants = self.config, len(timeline.tenants)
        scopes = Scopes(config, self._listed, timeline.tenants)
        others = (
            f' The others follow [defaults], with sharing = "{config.defaults.sharing}" and '
            f'scope = "{config.defaults.scope}".'
        )
        self.notes.append(
            f"{self._path} lists {len(scopes.listed):,} of the trace's {tenants:,} tenants."
            + others * (len(scopes.listed) < tenants)
        )
        return Conditions(
            config.selective_settings(),
            suggest_after=config.suggest_after,
            scope_of=scopes,
            published=self._publish(timeline.tree, prompts_of),
            pool=config.pool_settings(),
        )

    def _publish(self, tree: SegmentTree, prompts_of: _PromptsOf) -> list[int]:
        models = [root.model for root in tree.roots if root.has_tokens]
        if self._publications and not models:
            self.notes.append("`publish` is left out, as text cannot be matched with block hashes.")
            return []
        published = []
        for publication in self._publications:
            try:
                prompts = prompts_of(publication.body)
            except RecordError as error:
                raise PrefixWallError(f"{publication.file}: {error}.") from None
            for prompt in prompts:
                # A log may know the model by another name than the server does.
                for model in [prompt.model] if prompt.model in models and prompt.model else models:
                    published.append(tree.add(prompt._replace(model=model)))
        return published


def files_of(path: Path) -> list[Path]:
    """The config, and the files of the deployment that it names."""
    config = load_config(path)
    named = (config.secret_file, config.shadow_trace, config.usage_log, *config.publish)
    url = database_url(config.database, path) or ""
    database = [Path(url.removeprefix(_SQLITE))] if url.startswith(_SQLITE) else []
    return [path, *(path.parent / file for file in named if file), *database]


def _stored_tenants(path: Path, url: str | None) -> dict[str, Tenant]:
    if url is None:
        return {}
    try:
        return dict(_read_tenants(url))
    except PrefixWallError as error:
        raise PrefixWallError(
            f"{error} To replay without its tenants, use a copy of {path} that names no database."
        ) from None


def _read_tenants(url: str) -> Iterator[tuple[str, Tenant]]:
    from sqlalchemy import inspect

    from prefixwall.store.database import Database
    from prefixwall.tenants.stored.registry import TenantRegistry

    with contextlib.closing(Database(url)) as database:
        if database.is_empty():
            raise PrefixWallError(f"{database.name} is missing or empty.")
        with database.reading() as connection:
            # Replay migrates nothing. Format 1 has no tenants, and later ones store them alike.
            if not database.is_current(connection) and not inspect(connection).has_table("tenants"):
                return
        for row in TenantRegistry(database, Config(), by=""):
            yield row.name, row.table
