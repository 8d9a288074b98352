from tests.user import SCORE

# Each start of a cell leaves a line on the pod's own disk, which the stand-in keeps.
COUNTED = f'echo "$n" >>/fleetd/data/starts; {SCORE}'


def paid_grid(user, cells=2, run=COUNTED, pods=None, limits=None, **keys):
    pods = {"provider": "runpod", "gpu": "A40", "max": 1} | (pods or {})
    user.grid(cells, run, pods=pods, limits={"budget": 5} | (limits or {}), **keys)


def starts(cloud):
    return sorted(int(n) for file in cloud.folder.glob("*/volume/starts") for n in file.read_text().split())


def gated(run=COUNTED, after=0):
    """Cells above `after` wait until the test opens their pod's gate."""
    return f'while [ "$n" -gt {after} ] && [ ! -e /fleetd/data/gate ]; do echo waiting; sleep 0.1; done; {run}'


def open_gate(pod):
    (pod.folder / "volume").mkdir(parents=True, exist_ok=True)
    (pod.folder / "volume/gate").touch()


def open_gates(cloud):
    with cloud.lock:
        cloud.on_create = open_gate
        for pod in cloud.ours:
            open_gate(pod)


def leave_mid_cell(user, cloud, **keys):
    """The daemon dies while the one cell runs, and the cell then ends."""
    paid_grid(user, 1, gated(), **{"limits": {"lease": "3s"}} | keys)
    user.submit("--detach")
    user.until(lambda status: status["cells"]["running"])
    user.kill_daemon()
    open_gates(cloud)
    return cloud.ours[0]
