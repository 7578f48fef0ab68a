"""Which versions of the file a running process believes, and when."""

import os
from types import SimpleNamespace

import pytest

from prefixwall.config import reloading
from prefixwall.config.editing import revoke_keys
from prefixwall.config.keys import Role, digest
from prefixwall.config.reloading import CUT_SHORT_SECONDS, OPEN_FILE_SECONDS
from prefixwall.tenants.deployment import LiveDeployment

TEXT = f"""policy = "isolate"
publish = ["prompt.json"]
[tenants.a]
keys = ["{digest("a")}"]
[tenants.b]
keys = ["{digest("b")}"]
sharing = "none"
"""


@pytest.fixture
def live(tmp_path, monkeypatch):
    (tmp_path / "prefixwall.secret").write_bytes(os.urandom(32).hex().encode())
    (tmp_path / "prompt.json").write_text('{"prompt": "Hello"}')
    (tmp_path / "prefixwall.toml").write_text(TEXT)
    live, clock = LiveDeployment(tmp_path / "prefixwall.toml"), [0]
    monkeypatch.setattr(reloading, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def after(seconds):
        for _ in range(3):
            live.poll()
        clock[0] += seconds
        live.poll()
        return live.current

    live.after, live.path = after, live.current.path
    return live


def save_by_renaming(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize("fault", [os.unlink, lambda file: file.write_text("{")])
def test_a_bad_publication_is_withdrawn_and_holds_nothing_else_up(live, fault):
    prompt = live.path.with_name("prompt.json")
    fault(prompt)
    revoke_keys(live.path, "a", Role.TENANT, None)

    assert live.after(0).directory.api_keys.holder_of("a") is None
    assert live.current.publications == ()
    assert "prompt.json" in live.problems[0]

    prompt.write_text('{"prompt": "Hello again"}')
    assert len(live.after(0).publications) == 1
    assert not live.problems


@pytest.mark.parametrize("text", ["", "\n", " \r\n\t", "# To do\n", "\ufeff", "policy = ", "x = 1"])
@pytest.mark.parametrize("save", [save_by_renaming, lambda path, text: path.write_text(text)])
def test_an_empty_or_broken_file_leaves_the_last_good_one_in_force(live, text, save):
    first = live.current
    save(live.path, text)

    assert live.after(3600) is first
    assert live.problems


def test_a_config_with_removed_settings_leaves_the_last_good_one_and_names_them(live, caplog):
    first = live.current
    save_by_renaming(live.path, 'shadow = ["open"]\n' + TEXT.replace("isolate", "quorum"))

    assert live.after(3600) is first
    assert first.directory.api_keys.holder_of("a")
    [problem] = live.problems
    assert problem.startswith("The last good config stays in force.")
    assert "line 1: shadow" in problem
    assert "line 2: policy" in problem
    assert caplog.text.count(problem) == 1

    save_by_renaming(live.path, TEXT.replace("isolate", "selective"))
    assert (live.after(0).config.policy, live.problems) == ("selective", ())


def test_a_deleted_file_is_to_be_restored_and_not_made_anew(live, caplog):
    first = live.current
    live.path.unlink()

    assert live.after(3600) is first
    assert "Restore it" in caplog.text
    assert "keys add" not in caplog.text

    live.path.write_text(TEXT)
    assert live.after(0) is first
    assert not live.problems


@pytest.mark.parametrize("lines", range(1, TEXT.count("\n")))
def test_a_file_that_is_written_in_two_parts_is_not_applied_in_between(live, lines):
    first, new = live.current, TEXT.replace("isolate", "selective").splitlines(keepends=True)
    live.path.write_text("".join(new[:lines]))
    assert live.after(CUT_SHORT_SECONDS - 1) is first

    with live.path.open("a") as file:
        file.write("".join(new[lines:]))

    assert live.after(0).config.policy == "selective"


def test_a_file_that_a_program_still_has_open_waits_longer_and_says_so(live):
    first = live.current
    with live.path.open("a") as file:
        file.write("[tenants.c]\n")
        file.flush()
        assert live.after(OPEN_FILE_SECONDS - 1) is first
        assert "open for writing" in live.problems[0]
        file.write('sharing = "none"\n')

    assert live.after(0).config.tenants["c"].sharing == "none"
    assert not live.problems


def test_removing_the_last_table_lands_at_once_by_renaming_and_soon_in_place(live):
    without_b, without_both = (TEXT[: TEXT.index(f"[tenants.{name}]")] for name in "ba")

    save_by_renaming(live.path, without_b)
    assert live.after(0).directory.api_keys.holder_of("b") is None

    live.path.write_text(without_both)
    assert live.after(CUT_SHORT_SECONDS).directory.api_keys.holder_of("a") is None


def test_other_edits_in_place_land_at_once(live):
    live.path.write_text(TEXT.replace(f'"{digest("a")}"', ""))

    assert live.after(0).directory.api_keys.holder_of("a") is None


def test_the_secret_stays_and_a_key_that_takes_a_restart_says_so(live):
    secret = live.current.directory.secret
    live.path.with_suffix(".secret").write_bytes(os.urandom(32))
    live.path.write_text(f'secret_file = "other"\n{TEXT}')

    assert live.after(0).directory.secret == secret
    assert "secret_file: the new value takes a restart" in live.problems[0]


def test_a_read_that_fails_once_is_tried_again(live, monkeypatch):
    revoke_keys(live.path, "a", Role.TENANT, None)
    with monkeypatch.context() as patch:
        patch.setattr(reloading, "read_config_text", lambda _: 1 / 0)
        assert live.after(0).directory.api_keys.holder_of("a")

    assert live.after(10).directory.api_keys.holder_of("a") is None


def test_a_publication_that_keeps_changing_holds_up_no_revocation(live):
    live.path.write_text(TEXT[: TEXT.index("[tenants.b]")])
    for number in range(CUT_SHORT_SECONDS + 1):
        live.path.with_name("prompt.json").write_text(f'{{"prompt": "{"x" * number}"}}')
        live.after(1)

    assert live.current.directory.api_keys.holder_of("b") is None
