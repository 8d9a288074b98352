"""GPUs, as nvidia-smi reports them and as people name them."""

import re
from dataclasses import dataclass

from fleetd.shared.spec import Needs

QUERY = "nvidia-smi --query-gpu=index,name,memory.total,driver_version --format=csv,noheader,nounits"
_BRANDS = {"nvidia", "geforce", "tesla", "amd", "instinct", "generation"}
_LINE = re.compile(r"\s*(\d+),\s*(.+?),\s*([^,]+?)(?:,\s*(\S+))?\s*")


@dataclass(frozen=True)
class Card:
    index: str
    name: str
    vram: float  # GB; 0 where the card shares the machine's memory
    driver: str = ""


def parse_cards(text: str) -> list[Card]:
    cards = []
    for line in text.splitlines():
        if match := _LINE.fullmatch(line):
            mebibytes = re.match(r"\d+", match[3])
            vram = int(mebibytes[0]) * 2**20 / 1e9 if mebibytes else 0.0
            cards.append(Card(match[1], match[2], round(vram, 1), match[4] or ""))
    return cards


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[a-z0-9]+", name.lower()) if word not in _BRANDS]


def is_named(wanted: str, *names: str) -> bool:
    """Whole words must match, so `A40` is not an A4000 and `L40` is not an L40S."""
    words = _words(wanted)
    for have in map(_words, names):
        runs = {"".join(have[i:j]) for i in range(len(have)) for j in range(i + 1, len(have) + 1)}
        if words and (set(words) <= set(have) or "".join(words) in runs):
            return True
    return False


def fits(needs: Needs, vram: float, *names: str) -> bool:
    """Whether a pod's cards will do. Memory that the card does not report is taken on trust."""
    named = not needs.gpu or any(is_named(wanted, *names) for wanted in needs.gpu)
    return named and not 0 < vram < (needs.min_vram or 0)
