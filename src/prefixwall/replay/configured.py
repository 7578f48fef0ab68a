"""What `replay --config` takes from a config: the tenants' rules, and the published prompts."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefixwall.config.database import database_url
from prefixwall.config.keys import Role
from prefixwall.config.publications import read_publication
from prefixwall.config.reading import load_config
from prefixwall.config.schema import Config, Tenant
from prefixwall.config.secret import SECRET_BYTES, Secret
from prefixwall.errors import PrefixWallError
from prefixwall.replay.options import CacheScope, Share
from prefixwall.replay.requests import Prompt, Sender
from prefixwall.replay.scopes import Scope, default_scope
from prefixwall.replay.segments import SegmentTree
from prefixwall.replay.simulation import Conditions
from prefixwall.replay.timeline import Timeline
from prefixwall.replay.traces.model import RecordError
from prefixwall.tenants.directory import Directory

_PromptsOf = Callable[[dict[str, Any]], list[Prompt]]

_SQLITE = "sqlite:///"
# The LiteLLM hook's names for tenants. A trace has the id alone, or the start of a key's digest.
_HOOK_NAME = re.compile(r"(?:team|user):(.+)|(key:)sha256:([0-9a-f]{16})[0-9a-f]*")


class Configured:
    """Needs no secret, and changes neither the config nor its database."""

    def __init__(self, path: Path, share: Share | None) -> None:
        config = load_config(path)
        # Token issuers are left out, since their keys play no part and their files may be absent.
        self.config = config.model_copy(update={"share": share or config.share, "issuers": {}})
        self._publications = [read_publication(path.parent / file) for file in config.publish]
        self._path = path
        self._listed = _stored_tenants(path, database_url(config.database, path)) | config.tenants
        self._directory = self._directory_of(())
        self._hook_names = _by_name_in_logs(self._listed)
        self.notes: list[str] = []

    def conditions(self, timeline: Timeline, prompts_of: _PromptsOf) -> Conditions:
        """Adds the published prompts to the timeline's tree."""
        self._match(timeline.tenants)
        return Conditions(
            self.config.selective_settings(),
            suggest_after=self.config.suggest_after,
            scope_of=self._scope,
            published=self._publish(timeline.tree, prompts_of),
            pool=self.config.pool_settings(),
        )

    def _match(self, tenants: Collection[str]) -> None:
        self._directory = self._directory_of([*map(self._listed_name, tenants)])
        listed, defaults = len(self._directory.config.tenants), self.config.defaults
        others = (
            f' The others follow [defaults], with sharing = "{defaults.sharing}" and scope = '
            f'"{defaults.scope}".'
        )
        self.notes.append(
            f"{self._path} lists {listed:,} of the trace's {len(tenants):,} tenants."
            + others * (listed < len(tenants))
        )

    def _listed_name(self, name: str) -> str:
        return name if name in self._listed else self._hook_names.get(name, name)

    def _scope(self, sender: Sender, scope: CacheScope | None) -> Scope:
        directory, name = self._directory, self._listed_name(sender.tenant or "")
        if sender.sharing is not None and not directory.listed(name):
            # From a `shadow_trace`, whose server has applied the config and hidden the names.
            return default_scope(sender, scope, directory.is_preamble_only(self.config.defaults))
        gateway = directory.staff(Role.GATEWAY, "replay")
        tenant = directory.listed(name) or directory.behind_gateway(gateway, name)
        if scope:
            tenant = replace(tenant, rules=tenant.rules.model_copy(update={"scope": scope.value}))
        requester = directory.requester(tenant, sender.user, sender.salt)
        own = requester._replace(sender=tenant.sender, action=sender.action)
        return Scope(own, requester.sender != tenant.sender, tenant.is_guest)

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

    def _directory_of(self, names: Collection[str]) -> Directory:
        tenants = {name: self._listed[name] for name in names if name in self._listed}
        config = self.config.model_copy(update={"tenants": tenants})
        return Directory(config, Secret(bytes(SECRET_BYTES)))


def files_of(path: Path) -> list[Path]:
    """The config, and the files of the deployment that it names."""
    config = load_config(path)
    named = (config.secret_file, config.shadow_trace, config.usage_log, *config.publish)
    url = database_url(config.database, path) or ""
    database = [Path(url.removeprefix(_SQLITE))] if url.startswith(_SQLITE) else []
    return [path, *(path.parent / file for file in named if file), *database]


def _by_name_in_logs(listed: Collection[str]) -> dict[str, str]:
    # In reverse, so that a team wins over a user with the same id, as it does in the hook.
    matches = filter(None, map(_HOOK_NAME.fullmatch, sorted(listed, reverse=True)))
    return {"".join(match.groups("")): match[0] for match in matches}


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
