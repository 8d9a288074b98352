"""`fleetd image`, built by a real Buildah on a base image that is made here."""

import shutil
import subprocess

import pytest

from tests.conftest import lacking
from tests.e2e.paid import paid_grid
from tests.standins import images

SETUP = """# It's a comment, and then a line that goes on.
echo "built $(cat 'deps/a $b') $KIND ${#TOKEN}" \\
  >made
export PATH="$PWD/bin:$PATH" GREETING="it's
two lines"
echo 'setup ran'
"""
RUN = """printf '{"score": "%s"}' "$(cat made) $(echo $GREETING) ${PATH%%:*}" >"$FLEETD_OUT/m.json" """


@pytest.fixture
def build(tmp_path, boxes):
    """Builds a folder's Dockerfile, and returns the image's root."""
    lacking(None if shutil.which("buildah") else "Buildah is not installed")
    base = tmp_path / "base"
    for folder in ("bin", "tmp", "etc"):
        (base / folder).mkdir(parents=True)
    program = shutil.which("busybox")
    libraries = [
        word
        for word in subprocess.run(["ldd", program], capture_output=True, text=True).stdout.split()
        if word[0] == "/"
    ]
    subprocess.run(["cp", "-L", "--parents", program, *libraries, base], check=True)
    for applet in [*subprocess.check_output([program, "--list"], text=True).split(), "sshd"]:
        if not (base / "bin" / applet).exists():
            (base / "bin" / applet).symlink_to(program)
    (base / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\n")

    def buildah(*words):
        own = ["--storage-driver=vfs", f"--root={tmp_path}/images", f"--runroot={tmp_path}/run"]
        done = subprocess.run(["unshare", "-n", "buildah", *own, *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def build(folder, *flags):
        buildah("copy", box := buildah("from", "scratch"), base, "/")
        buildah("commit", box, "localhost/base")
        buildah("build", "--isolation=chroot", "--pull-never", *flags, "-t", "localhost/baked", folder)
        return buildah("mount", buildah("from", "--pull-never", "localhost/baked"))

    return build


@pytest.mark.slow
def test_a_pod_whose_image_holds_the_setup_skips_it(user, cloud, build, monkeypatch):
    def grid(setup):
        keys = {"setup": setup, "files": ["."], "env": {"KIND": "a'b"}, "secrets": ["TOKEN"]}
        paid_grid(user, 1, RUN, {"image": "baked"}, **keys)

    def pod_log():
        return user("logs", cloud.ours[-1].name).stdout

    user.env["TOKEN"] = "s3cret-t0ken"
    (user.folder / "token").write_text("s3cret-t0ken")
    (user.project / "deps").mkdir()
    for name, text in {"deps/a $b": "v1", "deps/private.log": "", ".gitignore": "*.log"}.items():
        (user.project / name).write_text(text)
    grid(SETUP)
    assert "--secret id=TOKEN" in user("image", "--base", "localhost/base").stderr
    root = build(user.project, f"--secret=id=TOKEN,src={user.folder}/token")
    assert subprocess.run(["grep", "-r", "s3cret", f"{root}/fleetd"]).returncode == 1
    assert not subprocess.check_output(["find", root, "-name", "private.log"])
    monkeypatch.setitem(images.IMAGES, "baked", f"mkdir -p /fleetd; cp -a {root}/fleetd/. /fleetd/")

    user.submit()
    assert user.scores() == ["built v1 a'b 12 it's two lines /fleetd/work/bin"]
    assert "skipped" in pod_log() and "setup ran" not in pod_log()
    grid(f"{SETUP}sleep 1")
    assert "Baking it with `fleetd image` would save" in user.submit().stderr and "setup ran" in pod_log()
    assert user.status()["setup"]["cost"] == pytest.approx(user.status()["setup"]["seconds"] * 0.45 / 3600, rel=0.1)


def test_what_cannot_be_baked_or_overwritten_is_refused(user):
    user.grid(setup="redis-server &")
    assert "can't hold a running process" in user("image", code=2).stderr
    user.grid(setup="true")
    (user.project / "Dockerfile").write_text("FROM mine")
    assert "fleetd did not write it" in user("image", code=2).stderr
    assert "FROM runpod/pytorch" in user("image", "-o", "-").stdout
