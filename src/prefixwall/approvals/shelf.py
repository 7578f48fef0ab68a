"""The texts that are shared on one server: the approved entries, and the files its config lists.

A listed file is public wherever a config lists it, and nowhere else. So two configs in a rolling
update do not contend for its entry.
"""

import functools
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from prefixwall.approvals.bodies import texts_of
from prefixwall.approvals.digests import ID_DIGITS
from prefixwall.approvals.entries import Model
from prefixwall.approvals.index import SortedPrefixes
from prefixwall.approvals.replica import Approved, View
from prefixwall.config.publications import Publication

# What a request asked for: an adapter's name, or all of the base model's.
Names = tuple[str, ...]
# The patterns of `only` that those names match, and a tenant or "" for everyone.
_Audience = tuple[frozenset[str], str]
_REMEMBERED = 4096


class Shelf:
    """Any decision, and any change to the files, makes a new one."""

    def __init__(
        self,
        view: View,
        publications: Iterable[Publication],
        model: Model,
        tools_first: bool,
        prints_date: bool = False,
    ) -> None:
        self.view, self.publications, self.tools_first = view, publications, tools_first
        # A denial of tokens from another tokenizer or date. Any text may be that one.
        self.has_unreadable_denial = any(
            other.name == model.name and (prints_date or other.tokenizer != model.tokenizer)
            for other in view.models_with_denials
        )
        self.listed: dict[Approved, Path] = {}
        self.withdrawn: dict[Approved, Path] = {}
        # Why a listed file is not public.
        self.held_back: dict[Path, str] = {}
        for publication in publications:
            self._list(publication)
        self.entries = (*view.approved, *self.listed)
        self._for_tenant: dict[str, list[Approved]] = {}
        for entry in self.entries:
            self._for_tenant.setdefault(entry.text.tenant, []).append(entry)
        self._patterns = {pattern for each in self.entries for pattern in each.only}
        self._matching = functools.lru_cache(_REMEMBERED)(self._find_matching)
        self._by_text: dict[_Audience, SortedPrefixes[Approved]] = {}
        self._by_tokens: dict[_Audience, SortedPrefixes[Approved]] = {}
        self._tokens: Mapping[str, bytes] = {}
        self.token_denial_of = functools.lru_cache(_REMEMBERED if view.denied_tokens else 0)(
            functools.partial(view.token_denial_of, model)
        )

    def has_entries(self, tenant: str) -> bool:
        return tenant in self._for_tenant or bool(self.view.approved_tokens and not tenant)

    def pinned(self, names: Names) -> list[Approved]:
        """Those that hold for these names. The config's files come first."""
        by_id, patterns = {each.id: each for each in self.view.approved}, self._matching(names)
        pinned = (*self.listed, *(by_id[id] for id in self.view.pinned if id in by_id))
        return [each for each in pinned if not each.only or patterns.intersection(each.only)]

    def by_text(self, names: Names, tenant: str = "") -> SortedPrefixes[Approved]:
        if (audience := (self._matching(names), tenant)) not in self._by_text:
            texts = (each for each in self._open_to(*audience) if not each.text.is_raw)
            streams = ((each.stream(self.tools_first), each) for each in texts)
            self._by_text[audience] = SortedPrefixes(streams)
        return self._by_text[audience]

    def by_tokens(
        self, names: Names, tokens: Mapping[str, bytes], tenant: str = ""
    ) -> SortedPrefixes[Approved]:
        """`tokens` has the usual rendering of each fingerprint. It is replaced, and not changed."""
        if tokens is not self._tokens:
            self._tokens, self._by_tokens = tokens, {}
        if (audience := (self._matching(names), tenant)) not in self._by_tokens:
            rendered = ((tokens.get(each.fingerprint), each) for each in self._open_to(*audience))
            self._by_tokens[audience] = SortedPrefixes(
                (packed, each)
                for packed, each in rendered
                if packed and (tenant or not self.token_denial_of(packed))
            )
        return self._by_tokens[audience]

    def _list(self, publication: Publication) -> None:
        view, file = self.view, publication.file
        if not (texts := texts_of(publication.route, publication.body)):
            self.held_back[file] = "it does not begin with text."
        for text in texts:
            fingerprint = view.catalogue.key.fingerprint(text)
            id = fingerprint[:ID_DIGITS]
            if denial := view.denial_of(text):
                self.held_back[file] = f"it is denied, by entry {denial}."
            elif self.has_unreadable_denial:
                self.held_back[file] = (
                    "a denied token entry, of another tokenizer or date, may be of this text. Deny "
                    "that text again, and withdraw the token entry."
                )
            elif fingerprint in view.withdrawn:
                self.withdrawn[Approved(id, fingerprint, text)] = file
                self.held_back[file] = (
                    "it has been withdrawn. Remove it from `publish`, or bring it back with "
                    "`prefixwall publish`."
                )
            else:
                # An operator's limit holds, also if a config lists the text later.
                limits = (each.only for each in view.approved if each.fingerprint == fingerprint)
                self.listed[Approved(id, fingerprint, text, " ".join(next(limits, ())))] = file

    def _find_matching(self, names: Names) -> frozenset[str]:
        return frozenset(p for p in self._patterns if any(fnmatchcase(n, p) for n in names))

    def _open_to(self, patterns: frozenset[str], tenant: str) -> Iterable[Approved]:
        entries = self._for_tenant.get(tenant, ())
        return (each for each in entries if not each.only or patterns.intersection(each.only))
