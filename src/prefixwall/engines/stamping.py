"""Makes the stamp of each prompt that leaves an API process: it gathers what the rule reads."""

import secrets
from typing import TYPE_CHECKING

from prefixwall.core.rule import Action, PolicyName, Requester, Sharing, Stamp, decide
from prefixwall.engines.catalogue_link import CatalogueLink, Match, Prompt
from prefixwall.http.bodies import MAX_REQUEST_ID_CHARACTERS
from prefixwall.http.caller import Caller
from prefixwall.logs import log_error
from prefixwall.tenants.deployment import LiveDeployment

if TYPE_CHECKING:
    from prefixwall.paper.owners import Owners


class Stamping:
    def __init__(self, live: LiveDeployment, catalogue: CatalogueLink) -> None:
        self._live, self._catalogue = live, catalogue
        self.errors = 0
        # Set once `selective` has been used.
        self.owners: Owners | None = None

    def _needs_preamble(self, requester: Requester) -> bool:
        config = self._live.current.config
        is_read = config.policy is PolicyName.SELECTIVE or config.shadow_trace is not None
        return requester.shares_preamble or (is_read and requester.preamble_only)

    async def stamp(
        self, caller: Caller, prompt: Prompt, request_id: str, follow_up: bool = False
    ) -> Stamp:
        """On any error, all of the prompt is private."""
        try:
            stamp = await self._decide(caller, prompt, follow_up)
        except Exception as error:
            self.errors += 1
            log_error(error)
            stamp = Stamp(caller.requester)
        stamp.tenant, stamp.request_id = caller.name, request_id[:MAX_REQUEST_ID_CHARACTERS]
        if caller.chose_id:
            # Another tenant may choose the same id, and the usage log must tell the two apart.
            stamp.request_id += f"-{secrets.token_hex(8)}"
        stamp.client_salted, stamp.self_test = caller.client_salted, caller.self_test
        stamp.follow_up, stamp.pin = follow_up or bool(caller.pin), caller.pin
        if principal := caller.principal:
            stamp.holder, stamp.is_guest = principal.sender, principal.is_guest
        return stamp

    async def _decide(self, caller: Caller, prompt: Prompt, follow_up: bool) -> Stamp:
        requester, catalogue, sent = caller.requester, self._catalogue, caller.sent
        if caller.self_test:
            # The proof must test the policy even while the catalogue cannot be read.
            return decide(requester, self._live.current.config.policy, 0, may_be_denied=False)
        if follow_up and requester.sharing is not Sharing.NONE:
            # Its prompt ends in generated tokens, which nobody may come to own or publish.
            requester = requester._replace(sharing=Sharing.READ, action=Action.SERVE)
        preamble, for_tenant, public = 0, Match(), Match()
        if sent and prompt.tokens and self._needs_preamble(requester):
            owner = requester.preamble_owner
            preamble = await catalogue.renderings.preamble_length(sent, owner, prompt.tokens)
        if requester.common and caller.principal and (tenant := caller.principal.addressee):
            for_tenant = await catalogue.look_up(requester, sent, prompt, tenant)
        if requester.sharing is not Sharing.NONE:
            public = await catalogue.look_up(requester, sent, prompt)

        # After every wait, so that an edit which has come meanwhile applies.
        policy, view = self._live.current.config.policy, catalogue.view
        may_be_denied = view is None or view.has_denials
        stamp = decide(requester, policy, public.tokens, may_be_denied, preamble, for_tenant.tokens)
        stamp.entry = public.entry
        if stamp.policy is PolicyName.SELECTIVE and requester.sharing is Sharing.FULL:
            self._note_owner(caller)
        return stamp

    def _note_owner(self, caller: Caller) -> None:
        if self.owners is None:
            from prefixwall.paper.owners import Owners

            self.owners = Owners()
        if caller.principal:
            self.owners.note(caller.principal, caller.requester.preamble_only)
