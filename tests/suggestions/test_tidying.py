"""What makes way when a table is full, and what expires."""

from prefixwall.suggestions import tidying
from testbed.catalogues import blocks, body, by_text, lease


def flood(catalogue, replica, is_trusted):
    for number in range(12):
        replica.send([f"account {number}"], blocks(f"{number:02}"), is_trusted=is_trusted)
    tidy(catalogue)


def tidy(catalogue):
    with catalogue.database.writing() as connection:
        tidying.tidy(connection)


def test_a_flood_of_readers_does_not_undo_what_trusted_tenants_have_sent(
    catalogue, replica, monkeypatch
):
    monkeypatch.setattr(tidying, "MAX_SIGHTINGS", 10)
    replica.send("AB", blocks("real"))
    flood(catalogue, replica, is_trusted=False)
    replica.send("C", blocks("real"))

    assert by_text(catalogue)["real"].tenants == 3


def test_trusted_tenants_who_fill_the_table_do_not_keep_readers_out(
    catalogue, replica, monkeypatch
):
    monkeypatch.setattr(tidying, "MAX_SIGHTINGS", 10)
    monkeypatch.setattr(tidying, "_OLDEST_SIGHTINGS", 3)
    flood(catalogue, replica, is_trusted=True)
    for reader in "ABC":
        replica.send(reader, blocks("real"), is_trusted=False)
        tidy(catalogue)

    assert by_text(catalogue)["real"].tenants == 3


def test_a_withdrawal_lasts_however_long_no_config_lists_the_file(catalogue):
    id = lease(catalogue, file := body(blocks("ab")))
    catalogue.withdraw(id, "ada")
    for seconds in (-3600, -tidying.EXPIRY_SECONDS - 1):
        lease(catalogue, file, seconds)
        tidy(catalogue)
        assert [entry.state for entry in catalogue.entries()] == ["withdrawn"]
