"""The gateway's copy of the catalogue's approved text, for `routing = "prefix"`.

The gateway has no tokenizer or template, so it looks for a request's system text in the entries'
text. That is only a guess at what a replica will match, but it uses nothing that is not public.
"""

import asyncio

from sqlalchemy import select

from prefixwall.approvals.entries import State
from prefixwall.approvals.replica import Replica, View
from prefixwall.approvals.rows import decoded_text_of
from prefixwall.gateway.payloads import NAMING_CHARACTERS
from prefixwall.store.tables import entries
from prefixwall.tenants.deployment import Deployment

# Each request is compared with this much of every entry. It leaves room for a template's own text.
_SEARCHED_CHARACTERS = 4096
_BETWEEN_ENTRIES = "\0"


def is_approved(system_beginning: str, approved_text: str) -> bool:
    is_whole = len(system_beginning) == NAMING_CHARACTERS
    return (
        is_whole and _BETWEEN_ENTRIES not in system_beginning and system_beginning in approved_text
    )


class ApprovedText:
    def __init__(self) -> None:
        self._replica: Replica | None = None
        self._text = ""
        self._read_from: View | None = None

    @property
    def current(self) -> str:
        """Empty from a decision until the text is read again, and while the catalogue is stale."""
        is_current = self._replica and self._replica.view is self._read_from
        return self._text if is_current else ""

    async def reconcile(self, deployment: Deployment) -> list[str]:
        config = deployment.config
        is_wanted = config.upstream.routing == "prefix"
        stored = deployment.directory.stored
        follower = stored.follower if stored and is_wanted else None
        if self._replica and self._replica.follower is not follower:
            self.close()
        if follower is None:
            problem = f'{deployment.path}: routing = "prefix" needs the replicas\' `database`.'
            return [problem] if is_wanted else []
        if self._replica is None:
            self._replica = Replica(follower, deployment.directory.secret)
        # Each decision makes a new view.
        if (view := self._replica.view) and view is not self._read_from:
            self._text = await asyncio.to_thread(_read, view)
            self._read_from = view
        return [self._replica.fault] if self._replica.has_failed else []

    def close(self) -> None:
        if self._replica:
            self._replica.close()
        self._replica, self._text, self._read_from = None, "", None


def _read(view: View) -> str:
    texts = [each.text.words for each in view.approved if not each.text.tenant]
    of_tokens = select(entries).where(
        entries.c.decision == State.APPROVED, entries.c.text.is_not(None)
    )
    with view.catalogue.database.reading() as connection:
        rows = connection.execute(of_tokens).all()
    texts += ("".join(decoded_text_of(view.catalogue.key, row)) for row in rows)
    return _BETWEEN_ENTRIES.join(sorted({text[:_SEARCHED_CHARACTERS] for text in texts}))
