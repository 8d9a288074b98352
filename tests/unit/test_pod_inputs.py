"""Inputs on a pod: the real scripts and the real sender, with no SSH between."""

import os
import shlex
import subprocess
from functools import partial

import anyio
import pytest

from fleetd.remote.connection import Connection
from fleetd.remote.input_link import SshInputs
from fleetd.remote.local_connection import LocalConnection
from fleetd.shared.digest_cache import DigestCache
from fleetd.shared.errors import BadCopy
from fleetd.shared.inputs import Input, InputChanged
from fleetd.shared.link import Staged, step_name
from tests.waiting import wait_for

PATH = "ck/it's a [b] $c"


class Sender:
    def __init__(self, pod, folder):
        self.pod, self.folder, self._steps = pod, folder, 0

    def make(self, files, path=PATH):
        for name, content in files.items():
            (self.folder / path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / path / name).write_bytes(content)
        cache = DigestCache(self.folder, self.folder, path)
        return Input.of(path, {f"{path}/{name}": cache.describe(f"{path}/{name}") for name in files})

    def call(self, method, *arguments):
        def command(*words):
            return shlex.join(["env", f"PATH={self.pod.env['PATH']}", *self.pod.command(*words)])

        async def call():
            return await getattr(SshInputs(Connection(LocalConnection()), command), method)(*arguments)

        return anyio.run(call)

    def send(self, sent):
        """Returns how many bytes the pod had already."""
        progress = []
        self.call("send", sent, self.folder, self.folder, progress.append)
        return progress[0]

    def stage(self, sent, cell, group=0, parallel=1):
        step = step_name(steps := self._steps + 1)
        self._steps = steps
        staged = Staged({"cell": cell}, group, {"ckpt": sent.path}, inputs=[sent.digest], parallel=parallel)
        self.pod.send(stage={step: staged})
        return step

    def output(self, sent, cell, group=0):
        step = self.stage(sent, cell, group)
        assert self.pod.ended(step).passed, self.pod.log(step)
        return self.pod.log(step)

    def is_given_back(self, sent, group=0):
        step = self.stage(sent, "true", group)
        return wait_for(lambda: step in self.pod.report().taken_back)

    def leave_behind(self, sent, name, content):
        """As an upload that broke off does."""
        self.call("begin", sent)
        file = self.pod.folder / f"inputs/{sent.digest}/tree/{sent.path}/{name}"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)


@pytest.fixture
def sender(new_pod, tmp_path):
    return Sender(new_pod(), tmp_path / "mine")


def test_an_upload_goes_on_within_a_file_and_is_checked(sender):
    sender.pod.start()
    weights = os.urandom(3 * 2**20)
    sent = sender.make({"a": b"whole", "back\\slash é": b"cut short", "weights": weights})
    sender.leave_behind(sent, "weights", bytes(2**20))
    with pytest.raises(BadCopy):
        sender.send(sent)
    assert sender.is_given_back(sent) and sender.call("held").partial == {sent.digest}

    for name, content in {"a": b"whole", "back\\slash é": b"cut", "weights": weights[: 2**21]}.items():
        sender.leave_behind(sent, name, content)
    assert sender.send(sent) > 2**21 - 2**13
    assert sender.output(sent, 'cat "$ckpt"/[ab]*') == "wholecut short"
    assert (sender.pod.folder / "work" / PATH / "weights").read_bytes() == weights


def test_a_check_that_outlived_its_link_leaves_an_input_that_is_in_use(sender):
    sender.pod.start()
    sender.send(sent := sender.make({"w": b"1"}))
    assert sender.output(sent, 'cat "$ckpt/w"') == "1"
    subprocess.run(sender.pod.command("input", "verify", sent.digest), env=sender.pod.env, timeout=60)
    assert (sender.pod.folder / "work" / PATH / "w").read_bytes() == b"1"


@pytest.mark.parametrize(("spoil", "message"), [(lambda file: file.write_text("2"), "changed"), (os.remove, "deleted")])
def test_an_input_that_is_no_longer_as_submitted_is_not_sent(sender, spoil, message):
    sender.pod.start()
    sent = sender.make({"w": b"1"})
    spoil(sender.folder / PATH / "w")
    with pytest.raises(InputChanged, match=message):
        sender.send(sent)
    assert not sender.call("held").ready


def test_no_cell_sees_what_an_earlier_cell_did_to_its_input(sender):
    sender.pod.start()
    sender.send(sent := sender.make({"w": b"1"}))
    sender.output(sent, 'touch "$ckpt/cache"')
    sender.output(sent, 'printf 2 >"$ckpt/w"')
    assert sender.is_given_back(sent) and sender.call("held").changed == {sent.digest}
    sender.send(sent)
    assert sender.output(sent, 'cat "$ckpt"/*') == "1"


def test_a_cell_is_marked_if_its_neighbour_changes_their_input(sender):
    sender.pod.start()
    sender.send(sent := sender.make({"w": b"1"}))
    reader = sender.stage(sent, 'until grep -q 2 "$ckpt/w"; do sleep 0.05; done', parallel=2)
    sender.stage(sent, 'printf 2 >"$ckpt/w"', parallel=2)
    assert sender.pod.ended(reader).saw_shared_files


def test_what_prepare_does_to_an_input_holds_for_its_group_only(sender):
    sender.pod.start(prepare='printf + >>"$ckpt/w"')
    sender.send(sent := sender.make({"w": b"1"}))
    show = partial(sender.output, sent, 'cat "$ckpt/w"')
    assert [show(), show()] == ["1+", "1+"]
    assert sender.is_given_back(sent, group=1)
    sender.send(sent)
    assert show() == "1+"


def test_a_new_version_replaces_the_old_whole_and_only_unneeded_inputs_are_dropped(sender):
    pod = sender.pod
    pod.start(prepare="echo >>prepared")
    sender.send(old := sender.make({"w": b"1", "extra": b"x"}))
    sender.send(new := sender.make({"w": b"2"}))
    assert sender.output(old, 'cat "$ckpt"/*') == "x1"
    step = sender.stage(new, 'until [ -e gate ]; do sleep 0.05; done; cat "$ckpt"/*')
    sender.call("drop", [old.digest, new.digest])
    (pod.folder / "work/gate").touch()
    assert pod.ended(step).passed and pod.log(step) == "2" and sender.call("held").ready == {new.digest}
    sender.call("drop", [new.digest])
    assert not list(pod.folder.rglob("w")) and not (pod.folder / "work/ck").exists()
    assert (pod.folder / "work/prepared").read_text() == "\n"


def test_a_download_that_runs_ahead_finds_its_input(sender):
    pod = sender.pod
    pod.start(download='cat "$ckpt/w" >>downloaded')
    first, second = sender.make({"w": b"1"}, "a"), sender.make({"w": b"2"}, "b")
    sender.send(first), sender.send(second)
    sender.stage(first, "until grep -q 12 downloaded; do sleep 0.05; done")
    assert sender.output(second, "cat downloaded", group=1) == "12"


def test_nothing_is_deleted_through_a_link(sender, tmp_path):
    (theirs := tmp_path / "data/step").mkdir(parents=True)
    sender.pod.start(setup=f"ln -s {theirs.parent} ck")
    sender.send(sent := sender.make({"w": b"1"}, "ck/step"))
    marker = sender.pod.ended(step := sender.stage(sent, "true"))
    assert marker.code and not marker.disk_full and "a link" in sender.pod.log(step)
    assert theirs.is_dir() and not list(theirs.iterdir())


def wait_for_download_ahead(pod, group):
    """Until it has run, or the pod has decided against it."""
    state = pod.folder / f"caches/{group}.state"
    wait_for(lambda: state.exists() and state.read_text().startswith(("passed", "put_off")))


def test_a_download_that_writes_in_an_input_does_not_run_ahead_while_other_cells_read_it(sender):
    pod = sender.pod
    pod.start(download='basename "$FLEETD_CACHE" >"$ckpt/tokens"')
    sender.send(sent := sender.make({"w": b"1"}))
    first = sender.stage(sent, 'until [ -e gate ]; do sleep 0.05; done; cat "$ckpt/tokens"', group=1)
    second = sender.stage(sent, 'cat "$ckpt/tokens"', group=2)
    wait_for_download_ahead(pod, group=2)
    (pod.folder / "work/gate").touch()
    assert pod.ended(second).passed and [pod.log(first), pod.log(second)] == ["1\n", "2\n"]


def test_a_download_does_not_run_ahead_if_its_input_would_replace_one_that_is_in_use(sender):
    pod = sender.pod
    pod.start(download="true")
    sender.send(old := sender.make({"w": b"1"}))
    sender.send(new := sender.make({"w": b"2"}))
    first = sender.stage(old, 'until [ -e gate ]; do sleep 0.05; done; cat "$ckpt/w"', group=1)
    second = sender.stage(new, 'cat "$ckpt/w"', group=2)
    wait_for_download_ahead(pod, group=2)
    (pod.folder / "work/gate").touch()
    assert pod.ended(second).passed and [pod.log(first), pod.log(second)] == ["1", "2"]
