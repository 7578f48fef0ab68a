"""The production rules with no server around them, for simulations. Lengths are in blocks."""

from collections.abc import Callable

from prefixwall.core.rule import ContentKeys, Placement, PolicyName, Requester, decide, place
from prefixwall.core.settings import SelectiveSettings
from prefixwall.paper.ledger import Counts, Ledger
from prefixwall.paper.selective import Selective


class Wall:
    """The clock starts at 0. `suspended` and `new_ledger` are as for `Selective`."""

    def __init__(
        self,
        policy: PolicyName,
        settings: SelectiveSettings = SelectiveSettings(),  # noqa: B008 (it is frozen)
        suspended: Callable[[int], bool] = lambda blocks: False,
        new_ledger: Callable[[SelectiveSettings, Counts], Ledger] = Ledger,
    ) -> None:
        self.policy = policy
        self.selective = Selective(settings, 0, suspended, new_ledger)

    def place(
        self,
        requester: Requester,
        keys: ContentKeys,
        now: float,
        preamble: int = 0,
        approved: int = 0,
        for_tenant: int = 0,
    ) -> Placement:
        stamp = decide(requester, self.policy, approved, False, preamble, for_tenant)
        if stamp.policy is not PolicyName.SELECTIVE:
            return place(stamp, 1)
        return self.selective.place(stamp, keys, 1, now)
