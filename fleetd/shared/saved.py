"""What a pod says of a checkpoint."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Saved:
    """A file in $FLEETD_CHECKPOINT."""

    size: int
    modified: int
    stamp: str  # changes whenever the file does
    renamed: bool = field(compare=False)  # since it was last written
    open: bool = field(compare=False)  # for writing
