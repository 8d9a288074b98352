"""Which files of a running cell's checkpoint are finished, and can be copied."""

from collections.abc import Mapping

from fleetd.shared.saved import Saved

QUIET_SECONDS = 2
_QUIET_IF_OPEN = 15
_AS_MUCH = 0.9
# A subfolder is most often one checkpoint, of use only when whole. A log in it must not hold it up for ever.
_PATIENCE = {True: 120, False: 5}


def _group(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""


def _kind(name: str) -> str:
    """A log is no stand-in for a subfolder, nor for weights."""
    return "/" if "/" in name else "".join(filter(str.isalpha, name.rpartition(".")[2]))


class Saves:
    def __init__(self, held: Mapping[str, tuple[int, int]]) -> None:
        self._held = dict(held)  # the size and time of each file at home
        self._copied: dict[str, Saved] = {}
        self._since: dict[str, tuple[Saved, float]] = {}
        self._waiting: dict[str, float] = {}  # by group

    def look(self, listing: Mapping[str, Saved], now: float, *, ended: bool, exited: bool) -> dict[str, Saved]:
        """Those to copy. A cell that `exited` was not killed."""
        self._since = {
            name: last if (last := self._since.get(name)) and last[0] == saved else (saved, now)
            for name, saved in listing.items()
        }
        news = {name: saved for name, saved in listing.items() if not self._is_home(name, saved)}
        if exited:
            # It may have failed in the middle of a save, which leaves a file shorter than the last.
            return {
                name: saved
                for name, saved in news.items()
                if saved.renamed or saved.size >= self._held.get(name, (0,))[0]
            }
        finished = {name: saved for name, saved in news.items() if self._is_finished(saved, now - self._since[name][1])}
        busy = {_group(name) for name in news.keys() - finished.keys()}
        self._waiting = {group: self._waiting.get(group, now) for group in busy & set(map(_group, finished))}
        held_up = {
            group
            for group, since in self._waiting.items()
            if (group if ended else now - since < _PATIENCE[bool(group)])
        }
        return {name: saved for name, saved in finished.items() if _group(name) not in held_up}

    def superseded(self, listing: Mapping[str, Saved], arrived: Mapping[str, Saved]) -> list[str]:
        """A cell may delete its old checkpoint before the new is whole, so it goes only for as much that is newer."""
        home = {name: saved for name, saved in listing.items() if name in arrived or self._is_home(name, saved)}
        gone: dict[str, list[str]] = {}
        for name in sorted(self._held.keys() - listing.keys()):
            gone.setdefault(_group(name) or name, []).append(name)
        dropped = []
        for names in gone.values():
            size, time = sum(self._held[name][0] for name in names), max(self._held[name][1] for name in names)
            newer = [
                saved.size for name, saved in home.items() if saved.modified >= time and _kind(name) == _kind(names[0])
            ]
            dropped += names * bool(newer and sum(newer) >= _AS_MUCH * size)
        return dropped

    def note(self, arrived: Mapping[str, Saved], dropped: list[str]) -> None:
        self._copied |= arrived
        self._held |= {name: (saved.size, saved.modified) for name, saved in arrived.items()}
        for name in dropped:
            del self._held[name]
            self._copied.pop(name, None)

    def _is_home(self, name: str, saved: Saved) -> bool:
        return self._held.get(name) == (saved.size, saved.modified) and self._copied.setdefault(name, saved) == saved

    @staticmethod
    def _is_finished(saved: Saved, quiet: float) -> bool:
        return quiet >= _QUIET_IF_OPEN if saved.open else saved.renamed or quiet >= QUIET_SECONDS
