"""What a cell does to the shipped files does not reach later cells."""

import pytest

from fleetd.remote import shipped
from fleetd.shared.link import Note
from tests.waiting import wait_for

FILES = {"prompt.txt": "original\n", "data/it's a|b.txt": "data\n", "other.txt": "another!\n"}
SHOW = "cat prompt.txt data/*.txt"


def shown(pod, group=0, **shared):
    step = pod.stage(SHOW, group, **shared)
    assert pod.ended(step).passed, pod.log(step)
    return pod.log(step).split()


def notes_of(pod, cell):
    step = pod.stage(cell)
    pod.ended(step)
    notes = pod.report().notes
    pod.send(forget=[step])
    return list(notes)


def test_later_cells_see_the_files_as_submitted(new_pod):
    pod = new_pod()
    pod.start(files=FILES)
    prompt = [Note("restored", "prompt.txt")]
    cells = {
        "echo changed >prompt.txt": prompt,
        "echo more >>prompt.txt; exit 1": prompt,
        "sed -i s/o/0/ prompt.txt": prompt,
        'mv prompt.txt "$FLEETD_OUT"': prompt,
        "ln -sf other.txt prompt.txt": prompt,
        "cp -p prompt.txt old; cat other.txt >prompt.txt; touch -r old prompt.txt; rm old": prompt,
        "rm -r data": [Note("restored", "data/it's a|b.txt")],
        'rm -rf "$PWD"': [Note("folder")],
        "touch prompt.txt; chmod 0 prompt.txt": [],
        "echo new >new.txt": [],
    }
    for cell, notes in cells.items():
        assert (cell, notes_of(pod, cell), shown(pod)) == (cell, notes, ["original", "data"])
    assert (pod.folder / "work/other.txt").read_text() == "another!\n"


def test_what_setup_and_prepare_change_stays(new_pod):
    pod = new_pod()
    prepare = 'for file in data/*; do echo "${model-a}" >"$file"; done'
    pod.start(files=FILES, setup="echo setup >>prompt.txt; rm other.txt", prepare=prepare)
    assert notes_of(pod, "true") == []
    assert notes_of(pod, "rm -r prompt.txt data") == [Note("restored", "prompt.txt, data/it's a|b.txt")]
    assert shown(pod) == ["original", "setup", "a"]
    assert shown(pod, 1, model="b") == ["original", "setup", "b"]
    assert not (pod.folder / "work/other.txt").exists()


def test_a_file_too_large_for_a_second_copy_is_named_and_later_cells_are_marked(new_pod, monkeypatch):
    monkeypatch.setattr(shipped, "_COPIED_BYTES", 100)
    pod = new_pod()
    pod.start(files=FILES | {"weights": "w" * 200})
    assert notes_of(pod, "chmod +x weights") == []
    assert not pod.ended(pod.stage()).saw_changed_files
    assert notes_of(pod, "echo >weights; rm prompt.txt") == [Note("restored", "prompt.txt"), Note("changed", "weights")]
    assert pod.ended(pod.stage()).saw_changed_files


def test_nothing_is_restored_through_a_link_to_the_users_own_folder(new_pod, tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "it's a|b.txt").write_text("the user's own")
    pod = new_pod()
    pod.start(files=FILES)
    assert notes_of(pod, f"rm -r data; ln -s {own} data") == [Note("changed", "data/it's a|b.txt")]
    assert (own / "it's a|b.txt").read_text() == "the user's own"


@pytest.mark.parametrize("cell", ['rm -rf "$PWD"', "rm -rf ./*"])
def test_a_deleted_folder_that_held_more_than_shipped_files_is_set_up_again(new_pod, cell):
    pod = new_pod()
    pod.start(files=FILES, setup="mkdir made")
    deleting, following = pod.stage(cell), pod.stage("test -d made")
    assert pod.ended(deleting).passed
    wait_for(lambda: not pod.report().running)
    assert following not in pod.report().markers
    pod.start(files=FILES, setup="mkdir made")
    assert pod.ended(following).passed


@pytest.mark.slow
def test_thousands_of_files_are_restored(new_pod):
    files = {f"samples/{number:040}": str(number) for number in range(3000)}
    pod = new_pod()
    pod.start(files=files)
    (note,) = notes_of(pod, "rm -r samples")
    assert note.subject.endswith("and 2997 more")
    assert {name: (pod.folder / "work" / name).read_text() for name in files} == files


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("phase", ["prepare", "service"])
def test_a_group_does_not_inherit_anothers_edits(new_pod, phase):
    edit = 'sed -i "s/original/$model/" prompt.txt'
    service = {"service": f"{edit}; touch up; sleep 100", "ready": "rm up"}
    pod = new_pod()
    pod.start(files=FILES, setup="echo setup >>prompt.txt", **({"prepare": edit} if phase == "prepare" else service))
    for model in "aaba":
        assert shown(pod, "ab".index(model), model=model) == [model, "setup", "data"]
    assert not any(marker.saw_restored_files for marker in pod.report().markers.values())


@pytest.mark.parametrize("phase", ["prepare", "run"])
def test_cells_are_marked_after_a_patch_was_undone(new_pod, phase):
    pod = new_pod()
    pod.start(files=FILES, **{phase: "[ -f .patched ] || { echo patch >>prompt.txt; touch .patched; }"})
    assert [pod.ended(pod.stage(group=group)).saw_restored_files for group in (0, 1)] == [False, True]


def test_the_quick_check_of_many_files_misses_no_change(new_pod):
    pod = new_pod()
    pod.start(
        files=FILES | {f"many/{number:0100}": "" for number in range(150)},
        setup='cp -r data old; for file in old/*; do echo >"$file"; done',
    )
    prompt, data = [Note("restored", "prompt.txt")], [Note("restored", "data/it's a|b.txt")]
    cells = {
        "touch data/new": [],
        "cp -p prompt.txt was; cat other.txt >prompt.txt; touch -r was prompt.txt": prompt,
        "rm prompt.txt": prompt,
        "mv data gone; mv old data": data,
    }
    for cell, notes in cells.items():
        assert (cell, notes_of(pod, cell)) == (cell, notes)
