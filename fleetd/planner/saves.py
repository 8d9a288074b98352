"""Which files of a running cell's checkpoint are finished, and can be copied."""

from collections.abc import Mapping

from fleetd.shared.saved import Saved

QUIET_SECONDS = 2
_QUIET_IF_OPEN = 15
# A subfolder is most often one checkpoint, of use only when whole. A log in it must not hold it up for ever.
_PATIENCE = {True: 120, False: 5}


def _group(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""


class Saves:
    def __init__(self, held: Mapping[str, tuple[int, int]]) -> None:
        self._held = dict(held)  # the size and time of each file at home
        self._copied: dict[str, Saved] = {}
        self._since: dict[str, tuple[Saved, float]] = {}
        self._waiting: dict[str, float] = {}  # by group

    def look(self, listing: Mapping[str, Saved], now: float, *, ended: bool, exited: bool) -> dict[str, Saved]:
        """Those to copy. A cell that was killed may have left a file half written, and one that `exited` has not."""
        self._since = {
            name: last if (last := self._since.get(name)) and last[0] == saved else (saved, now)
            for name, saved in listing.items()
        }
        news = {name: saved for name, saved in listing.items() if not self._is_home(name, saved)}
        if exited:
            return news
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
        """A cell may delete its old checkpoint before the new one is whole, so the old one goes only for a new."""
        whole = all(name in arrived or self._is_home(name, saved) for name, saved in listing.items())
        return sorted(self._held.keys() - listing.keys()) if listing and (arrived or whole) else []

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
