"""When a checkpoint's files are copied, and where they may land."""

from fleetd.planner.saves import Saves
from fleetd.results import checkpoint
from fleetd.shared.saved import Saved


def file(version, *, renamed=False, open=False):
    return Saved(version, version, str(version), renamed, open)


def look(saves, now, ended=False, exited=False, **files):
    listing = {name.replace("_", "/"): saved for name, saved in files.items()}
    wanted = saves.look(listing, now, ended=ended, exited=exited)
    saves.note(wanted, gone := saves.superseded(listing, wanted))
    return sorted(wanted), gone


def test_a_file_is_copied_once_when_it_has_stopped_changing():
    saves = Saves({})
    rounds = [look(saves, now, a=file(version))[0] for now, version in ((0, 1), (2, 2), (4, 2), (6, 2))]
    assert rounds == [[], [], ["a"], []]
    assert look(saves, 8, a=file(3, renamed=True))[0] == ["a"]
    assert [look(saves, now, a=file(4, open=True))[0] for now in (10, 14, 30)] == [[], [], ["a"]]


def test_the_old_checkpoint_stays_until_the_new_one_is_whole():
    saves = Saves({"old/w": (1, 1)})
    for now in (0, 2, 4):
        assert look(saves, now, new_config=file(1), new_w=file(now)) == ([], [])
    assert look(saves, 6, new_config=file(1), new_w=file(4)) == (["new/config", "new/w"], ["old/w"])


def test_a_log_or_half_a_checkpoint_does_not_replace_a_whole_one():
    saves = Saves({"old/model": (5, 1), "old/optimizer": (5, 1)})
    assert look(saves, 0, log=file(50, renamed=True), new_model=file(5, renamed=True)) == (["log", "new/model"], [])
    assert look(saves, 2, new_model=file(5), new_optimizer=file(5, renamed=True))[1] == ["old/model", "old/optimizer"]
    assert look(Saves({"w": (9, 0)}), 0, ended=True, exited=True, w=file(3))[0] == []


def test_a_log_that_never_rests_holds_nothing_up_for_long():
    saves = Saves({})
    assert [look(saves, now, w=file(1), log=file(now))[0] for now in (0, 2, 8)] == [[], [], ["w"]]


def test_what_a_killed_cell_was_writing_is_left():
    assert look(Saves({}), 0, ended=True, w=file(1))[0] == []
    assert look(Saves({}), 0, ended=True, exited=True, w=file(1))[0] == ["w"]


def test_nothing_is_written_through_a_link_of_an_earlier_copy(tmp_path):
    home, arrived = tmp_path / "home", tmp_path / "in"
    (arrived / "up").mkdir(parents=True)
    (arrived / "up/victim").write_text("x")
    home.mkdir()
    (home / "up").symlink_to("..")
    checkpoint.update(home, {arrived: {"up/victim": file(1), "../in/up/victim": file(1)}}, ["../in"])
    assert checkpoint.held(home) == {"up/victim": (1, 1)} and not (tmp_path / "victim").exists()
