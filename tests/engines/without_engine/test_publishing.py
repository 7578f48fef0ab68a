"""Files under `publish`, and a publisher's requests, as the API half decides them."""

import contextlib
import itertools
import json
import shutil
import tempfile

import pytest

from prefixwall.approvals import decisions
from prefixwall.approvals.bodies import COMPLETIONS
from prefixwall.engines import upkeep
from prefixwall.engines.catalogue_link import CatalogueLink
from prefixwall.errors import PrefixWallError
from prefixwall.http.publishing import DeclinedError
from prefixwall.store import follower
from tests.engines.without_engine.deployment import (
    MODEL,
    NEWCOMER,
    ApiProcess,
    Engine,
    as_body,
    prompt_of,
)
from tests.engines.without_engine.letters import text_of

DATABASE = "sqlite:///prefixwall.db"
TENANTS = {"newcomer": NEWCOMER}


@pytest.fixture
def temporary_folders(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return lambda: list(folder.iterdir())


@pytest.fixture
def listing(tmp_path):
    """Writes a request body, and gives the file's name."""
    numbers = itertools.count()

    def listing(prompt, model=MODEL):
        file = tmp_path / f"{next(numbers)}.json"
        file.write_text(json.dumps(as_body(prompt) | {"model": model}))
        return file.name

    return listing


@pytest.fixture(params=[{"database": DATABASE}, {}], ids=["a database", "none"])
def new_server(request, new_deployment):
    return lambda **settings: new_deployment(TENANTS, **request.param, **settings)


@pytest.fixture
def server(new_server):
    return new_server()


@pytest.fixture
def with_database(new_deployment):
    return lambda **settings: new_deployment(TENANTS, database=DATABASE, **settings)


@pytest.fixture
def another_process():
    with contextlib.ExitStack() as stack:

        def start(server, engines=None):
            process = ApiProcess(server.path, engines or server.engines)
            return stack.enter_context(contextlib.closing(process))

        yield start


def hit(server, prompt, **options):
    return server.send("newcomer", prompt, **options)


def shared(server, prompt, **options):
    hit(server, prompt, **options)
    return hit(server, prompt, **options)


def published_prompts(server):
    return server.finish(server.adapter.stats())[0]["published_prompts"]


def test_a_listed_file_is_warm_on_every_engine_and_public_only_as_far_as_it_goes(
    new_server, listing
):
    server = new_server(publish=[listing("abc")], engines=2)
    server.reload()
    assert server.adapter.requests == 2

    assert [hit(server, "abcx", engine=engine) for engine in range(2)] == [3, 3]
    assert [shared(server, prompt) for prompt in ("abcx", "abx", "x")] == [3, 2, 0]
    assert [hit(server, "abcx", model="adapter") for _ in range(2)] == [0, 3]
    assert published_prompts(server) == 1


def test_a_file_is_public_while_the_config_lists_this_version_of_it(server, listing, tmp_path):
    server.set(publish=[file := listing("abc")])
    assert hit(server, "abc") == 3

    (tmp_path / listing("axy")).replace(tmp_path / file)
    server.reload()
    assert [hit(server, prompt) for prompt in ("abc", "axy")] == [1, 3]

    server.set(publish=[])
    assert (shared(server, "axy"), published_prompts(server)) == (0, 0)


def test_a_prompt_stays_public_while_a_command_or_any_listing_holds_it(server, listing):
    kept = listing("xy")
    server.set(publish=[kept, listing(["xy", "z", "w"])])
    server.publish("z")

    def public_after(files):
        server.set(publish=files)
        return [shared(server, prompt) for prompt in ("xy", "z", "w")]

    assert [public_after([kept]), public_after([])] == [[2, 1, 0], [0, 1, 0]]


def test_a_listing_that_is_rendered_after_its_removal_stays_private(server, listing):
    server.set(publish=[listing("abc")], engines_too=False)
    earlier = server.live.current
    server.set(publish=[])

    server.finish(server.adapter._publishing.warm_files(earlier))

    assert shared(server, "abc") == 0


def test_a_listing_that_is_declined_is_a_problem_and_is_not_computed(new_server, listing, log):
    server = new_server(publish=[listing("a")], block_tokens=32)

    (problem,) = server.reload()

    assert "less than one block" in problem
    assert "Published" not in log.text
    assert server.adapter.requests == 0


def test_a_published_prompt_is_warm_at_once_and_private_once_withdrawn(new_server):
    server = new_server(engines=2)

    assert server.publish("abc") == ("published", 48, 48)
    assert [hit(server, "abcx", engine=engine) for engine in range(2)] == [3, 3]

    assert server.publish("abc", withdraw=True) == ("withdrawn", 48, 0)
    assert shared(server, "abc") == 0
    with pytest.raises(DeclinedError, match="not published"):
        server.publish("abc", withdraw=True)


def test_withdrawing_a_prompt_keeps_what_another_published_prompt_begins_with(server):
    server.publish("abcd")
    server.publish("abxy")

    assert server.publish("abcd", withdraw=True) == ("withdrawn", 64, 32)
    assert [hit(server, prompt) for prompt in ("abcd", "abxy")] == [2, 4]


def test_publishing_past_the_bound_is_refused_and_says_so(server, monkeypatch):
    monkeypatch.setattr(decisions, "MAX_APPROVED_BLOCKS", 1)
    server.publish("abc")

    with pytest.raises(DeclinedError, match="would pass the limit"):
        server.publish("xyz")

    assert [shared(server, prompt) for prompt in ("abc", "xyz")] == [3, 0]


def test_a_listed_file_that_is_withdrawn_stays_so_until_it_is_published_again(
    new_server, listing, another_process
):
    server = new_server(publish=[file := listing("abc")])
    other = another_process(server)

    assert server.publish("abc", withdraw=True) == ("withdrawn_but_listed", 48, 0)
    server.set(window="1h")
    other.read_catalogue()
    assert [shared(each, "abc") for each in (server, other)] == [0, 0]

    for files in ([], [file]):
        server.set(publish=files)
        other.reload()
    restarted = another_process(server)
    assert [shared(each, "abc") for each in (server, other, restarted)] == [0, 0, 0]
    assert "it has been withdrawn" in server.reload()[0]

    server.publish("abc")
    other.read_catalogue()
    assert [hit(each, "abc") for each in (server, other)] == [3, 3]
    assert server.reload() == []


def test_two_configs_in_a_rolling_update_make_no_entry_flap(with_database, listing, tmp_path):
    old = with_database(publish=[kept := listing("abc"), dropped := listing("old")])
    path = old.path.with_name("new.toml")
    path.write_text(old.path.read_text().replace(dropped, listing("new")))
    assert kept in path.read_text()

    def observe(servers):
        for server in servers:
            server.reload()
            server.catch_up()
        public = [[shared(each, prompt) for prompt in ("abc", "old", "new")] for each in servers]
        return public, {entry.source.words: (entry.id, entry.state) for entry in old.entries()}

    with contextlib.closing(ApiProcess(path, [Engine()])) as new:
        public, listed = observe([old, new])
        assert public == [[3, 3, 0], [3, 0, 3]]
        assert [state for _, state in listed.values()] == ["approved"] * 3

        views = [each.catalogue_link.view for each in (old, new)]
        for _ in range(3):
            assert observe([new, old]) == (public[::-1], listed)
        assert [each.catalogue_link.view for each in (old, new)] == views


def test_a_file_leaves_the_list_once_no_config_renews_it(with_database, listing, monkeypatch):
    server = with_database(publish=[kept := listing("abc"), listing("old")])
    with monkeypatch.context() as patch:
        patch.setattr(upkeep, "_LEASE_SECONDS", -1)
        server.catch_up()

    server.set(publish=[kept])
    server.catch_up()

    (entry,) = server.entries()
    assert (entry.source.words, entry.owner, entry.name, entry.tokens) == (
        text_of("abc"),
        "config",
        "0",
        48,
    )
    assert hit(server, "abc") == 3
    assert server.adapter.stamp.entry == entry.id


def test_a_publishers_ordinary_request_publishes_nothing(server):
    for _ in range(2):
        assert server.post(server.publisher(), as_body("abc"), COMPLETIONS).public == ""
    server.catch_up()
    assert (shared(server, "abc"), server.entries()) == (0, [])

    server.publish("abc")

    assert hit(server, "abc") == 3
    assert [entry.owner for entry in server.entries()] == ["publisher"]


def test_a_request_that_the_engine_refuses_publishes_nothing(server):
    with pytest.raises(PrefixWallError, match="answered 400"):
        server.publish({"input": "This front end has no such route. " * 4})

    assert server.entries() == []


def deny(server, prompt, under):
    """As text or, under a model's name, as the tokens that an earlier release denied."""
    if under is None:
        server.deny(prompt)
    else:
        denied = prompt_of(prompt, under)
        server.add_token_entry(denied.tokens, "denied", denied.adapter)


@pytest.mark.parametrize("denied_under", [None, MODEL, "adapter"])
@pytest.mark.parametrize("is_denied_first", [True, False])
@pytest.mark.parametrize(("denied", "public"), [("ab", 0), ("abc", 0), ("abcd", 3), ("abx", 3)])
def test_a_denial_beats_a_listing_that_begins_with_it(
    with_database, listing, denied, public, is_denied_first, denied_under
):
    server = with_database()
    steps = [
        lambda: deny(server, denied, denied_under),
        lambda: server.set(publish=[listing("abc")]),
    ]
    for step in steps if is_denied_first else reversed(steps):
        step()

    assert [shared(server, "abc", model=each) for each in (MODEL, "adapter")] == [public] * 2


@pytest.mark.parametrize("denied_under", [None, MODEL, "adapter"])
def test_a_publisher_can_neither_publish_denied_text_nor_lift_the_denial(
    with_database, denied_under
):
    server = with_database()
    deny(server, "ab", denied_under)

    with pytest.raises(DeclinedError, match="not published"):
        server.publish("ab", denied_under, withdraw=True)
    with pytest.raises(DeclinedError, match="it is denied"):
        server.publish("abc")

    assert shared(server, "abc") == 0
    assert server.publish("ax").public_tokens == 32


def test_each_of_several_prompts_in_a_body_is_published_and_withdrawn(server):
    assert server.publish(["ab", "xyz"]).outcome == "published"
    assert [hit(server, prompt) for prompt in ("ab", "xyz")] == [2, 3]

    assert server.publish(["never published", "ab", "xyz"], withdraw=True).outcome == "withdrawn"
    assert [shared(server, prompt) for prompt in ("ab", "xyz")] == [0, 0]


@pytest.mark.parametrize("prompts", [["ab", "secret"], ["secret", "ab"]])
def test_one_of_several_prompts_that_is_declined_speaks_for_the_body(with_database, prompts):
    server = with_database()
    server.deny("secret")

    with pytest.raises(DeclinedError, match="it is denied"):
        server.publish(prompts)

    assert [shared(server, prompt) for prompt in prompts] == [0, 0]


def test_an_error_in_one_of_several_prompts_is_not_reported_as_success(server, monkeypatch):
    async def render(route, body):
        return 1 / 0 if body == as_body("long") else await server.front_end.tokens(route, body)

    monkeypatch.setattr(server.catalogue_link.renderings, "render", render)

    with pytest.raises(DeclinedError):
        server.publish(["a", "long"])

    assert server.entries() == []


@pytest.mark.parametrize(("block_tokens", "tokens"), [(8, 80), (24, 48), (32, 64), (40, 80)])
@pytest.mark.parametrize("is_listed", [True, False])
def test_only_whole_blocks_are_public_and_a_receipt_counts_those_that_the_catalogue_can_name(
    new_deployment, listing, block_tokens, tokens, is_listed
):
    files = [listing("abcde")] if is_listed else []
    server = new_deployment(TENANTS, block_tokens=block_tokens, publish=files)
    if not is_listed:
        assert server.publish("abcde") == ("published", tokens, tokens)

    assert shared(server, "abcdefgh") == 80 // block_tokens
    assert shared(server, "abxyzxyz") == 32 // block_tokens
    assert server.publish("abcde", withdraw=True)[1:] == (tokens, 0)


@pytest.mark.parametrize("policy", ["isolate", "selective", "open"])
def test_an_error_in_the_lookup_makes_the_request_private(new_deployment, monkeypatch, policy):
    server = new_deployment(TENANTS | {"owner": {}}, policy=policy)
    server.publish("abc")
    server.send("owner", "abcd")

    with monkeypatch.context() as patch:
        patch.setattr(CatalogueLink, "look_up", lambda *_: 1 / 0)
        assert shared(server, "abcd") == 0
    assert hit(server, "abcd") == (3 if policy == "isolate" else 4)
    assert server.finish(server.adapter.stats())[0]["errors"] > 0


def test_while_the_database_is_down_nothing_changes_and_in_the_end_nothing_is_shared(
    with_database, listing, tmp_path, monkeypatch
):
    (folder := tmp_path / "data").mkdir()
    server = with_database(publish=[listing("abc")])
    server.set(database="sqlite:///data/prefixwall.db")
    server.publish("xy")
    folder.rename(tmp_path / "away")

    for prompt, withdraw in [("new", False), ("xy", True), ("abc", True)]:
        with pytest.raises(DeclinedError, match="could not write to its database"):
            server.publish(prompt, withdraw=withdraw)
    assert [shared(server, prompt) for prompt in ("abc", "xy", "new")] == [3, 2, 0]

    with monkeypatch.context() as patch:
        server.read_catalogue()
        patch.setattr(follower, "STALE_SECONDS", 0)
        assert [shared(server, prompt) for prompt in ("abc", "xy")] == [0, 0]
        assert server.reload() == ["Nothing is shared, as the catalogue cannot be read."]

    shutil.move(tmp_path / "away", folder)
    server.read_catalogue()
    assert server.publish("new").outcome == "published"
    assert [shared(server, prompt) for prompt in ("abc", "xy", "new")] == [3, 2, 3]


def test_a_file_that_is_listed_while_the_database_is_down_is_public_once_it_is_up(
    new_deployment, listing, tmp_path
):
    database = "sqlite:///data/prefixwall.db"
    server = new_deployment(TENANTS, database=database, publish=[listing("abc")])
    assert shared(server, "abc") == 0

    (tmp_path / "data").mkdir()
    server.read_catalogue()

    assert shared(server, "abc") == 3


@pytest.mark.parametrize("database", ["sqlite:///other.db", None])
def test_another_database_ends_the_old_ones_decisions_at_once_and_keeps_the_listings(
    with_database, listing, database
):
    server = with_database(publish=[listing("abc"), listing("withdrawn")])
    server.publish("xy")
    server.publish("withdrawn", withdraw=True)

    def public():
        return [shared(server, prompt) for prompt in ("abc", "xy", "withdrawn")]

    server.set(database=database, engines_too=False)
    assert public() == [0, 0, 0]
    assert server.reload() == []
    # A withdrawal is a decision, and so stays behind with the others.
    assert public() == [3, 0, 9]
    server.set(database=DATABASE)
    assert public() == [3, 2, 0]


def test_a_temporary_database_serves_all_processes_of_one_server_and_no_other(
    temporary_folders, new_deployment, another_process
):
    server = new_deployment(TENANTS)
    sibling, stranger = another_process(server), another_process(server, [Engine()])

    server.publish("abc")
    for process in (sibling, stranger):
        process.read_catalogue()
    assert [shared(process, "abc") for process in (sibling, stranger)] == [3, 0]
    assert [published_prompts(process) for process in (sibling, stranger)] == [1, 0]

    sibling.publish("abc", withdraw=True)
    server.read_catalogue()
    assert shared(server, "abc") == 0
    assert [folder.stat().st_mode & 0o777 for folder in temporary_folders()] == [0o700] * 2


@pytest.mark.parametrize("ending", ["close", "a database is named"])
def test_a_temporary_database_is_removed_when_it_is_done_with(
    temporary_folders, new_deployment, ending
):
    server = new_deployment()
    server.publish("abc")
    assert len(temporary_folders()) == 1

    server.close() if ending == "close" else server.set(database=DATABASE)

    assert temporary_folders() == []


@pytest.mark.parametrize("denied_under", [None, MODEL])
@pytest.mark.parametrize("block_tokens", [16, 24, 32, 64])
def test_a_denial_beats_the_same_body_whatever_the_block_size(
    with_database, listing, block_tokens, denied_under
):
    server = with_database(publish=[listing("abcde")], block_tokens=block_tokens)
    assert server.send("newcomer", "abcde") > 0

    deny(server, "abcde", denied_under)

    assert server.send("newcomer", "abcde") == 0
    with pytest.raises(DeclinedError, match="denied"):
        server.publish("abcde")


def test_withdrawing_several_prompts_tells_of_the_one_that_stays_public(server):
    for prompt in ("abc", "xyz", "xyzw"):
        server.publish(prompt)

    _, tokens, public_tokens = server.publish(["abc", "xyz"], withdraw=True)

    assert tokens == public_tokens == 48


def test_a_lost_temporary_database_is_made_anew_for_every_process(
    temporary_folders, new_deployment, listing, another_process
):
    server = new_deployment(TENANTS, publish=[listing("abc")])
    sibling = another_process(server)
    shutil.rmtree(*temporary_folders())

    for process in (server, sibling):
        process.read_catalogue()
        assert process.reload() == []
    server.publish("xyz")
    sibling.read_catalogue()

    assert [sibling.send("newcomer", prompt) for prompt in ("abc", "xyz")] == [3, 3]
