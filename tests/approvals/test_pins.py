"""The order of pins and the servers' findings, in each kind of database."""

from prefixwall.approvals.entries import Owner
from prefixwall.approvals.pins import write_findings
from prefixwall.approvals.replica import _PINNED
from prefixwall.suggestions.review import Review
from testbed.catalogues import SECRET, blocks, body, text_in


def test_pins_keep_their_order_and_a_fault_outranks_a_confirmation(database_url):
    texts = [text_in(body(blocks(name))) for name in ("ab", "cd", "ef")]
    with Review.open(database_url, SECRET) as catalogue:
        with catalogue.deciding("ada") as (decider, connection):
            ids = [decider.approve(text, Owner.REVIEW, pin=True).id for text in texts]
            for text, pin in ((texts[0], False), (texts[0], True), (texts[1], True)):
                decider.approve(text, Owner.REVIEW, pin=pin)
            assert connection.scalars(_PINNED).all() == [*ids[1:], ids[0]]

        def state_after(finding):
            assert write_findings(
                catalogue.database, {catalogue.key.fingerprint(texts[0]): finding}
            )
            return catalogue.entry(ids[0]).pin

        assert [*map(state_after, ("", "", "no room", ""))] == ["held", "held", "failed", "failed"]
