"""What providers offer, what fleetd orders from them, and how they list pods."""

import math
import re
from dataclasses import dataclass, field
from enum import StrEnum

from fleetd.shared.cards import is_named, with_size
from fleetd.shared.needs import Needs


@dataclass(frozen=True)
class Offer:
    key: str  # the provider's identifier for the offer; stable between calls
    gpu: str
    gpus: int
    vram: float  # GB, all cards together
    price: float = 0.0  # dollars an hour for the cards
    disk_price: float = 0.0  # dollars an hour for the disk, while the pod runs
    stock: str = "available"  # shown to the user; "none" means sold out
    slots: int | None = None  # how many pods it can hold, if that is known
    elastic: bool = False  # it can hold more pods than `slots` if the user asks for more
    alias: str = ""  # the GPU's short name
    location: str = ""  # pods with the same location tend to fail together
    provider: str = ""  # the provider's name in the config; filled in by the run
    spot: bool = False
    single: bool = False  # the offer is one machine, so it can be rented only once
    lifetime: float | None = None  # the longest that the provider lets a pod run, in seconds
    stop_lag: float = 0  # seconds from a pod's request to stop until its billing ends

    @property
    def id(self) -> tuple[str, str]:
        return self.provider, self.key

    @property
    def paid(self) -> bool:
        return self.price > 0

    @property
    def rate(self) -> float:
        return self.price + self.disk_price

    @property
    def in_stock(self) -> bool:
        return self.stock != "none"

    def is_called(self, name: str) -> bool:
        return is_named(name, *(with_size(each, self.vram, self.gpus) for each in (self.gpu, self.alias)))

    @property
    def label(self) -> str:
        name = self.alias or self.gpu
        return f"{self.gpus}x {name}" if self.gpus > 1 else name


@dataclass(frozen=True)
class Address:
    """How to reach a pod. With no `host_key` or `first_use`, the user's own SSH configuration applies."""

    host: str  # empty for this machine, with no SSH
    folder: str = ""  # absolute, or relative to the login's home
    port: int | None = None
    user: str | None = None
    host_key: str | None = None
    identity_file: str | None = None
    known_hosts: str | None = None
    first_use: str | None = None  # trust the first connection's host key, and store it under this name
    proxy: str | None = None  # a shell command that carries the connection, as ProxyCommand does
    gate: str | None = None  # a script that prints "ready", or what the pod is waiting for
    enter: str | None = None  # a prefix for each command, which makes it start in the pod's folder
    ssh_agent: str | None = None  # the value of SSH_AUTH_SOCK for this login; None keeps this process's value


@dataclass(frozen=True)
class Order:
    """A request for one pod. Durations are in seconds."""

    name: str
    offer: Offer
    needs: Needs
    public_key: str
    lease: float  # how long an idle pod waits for the daemon before it stops itself
    boot_timeout: float
    stop_in: float  # the pod must stop its own billing this long from now
    grace: float  # the minimum time that a resumed pod waits for the daemon
    avoid: frozenset[str] = frozenset()  # locations whose pods have failed
    environ: dict[str, str] = field(default_factory=dict, repr=False)
    max_lifetime: float = math.inf  # how long the run's whole budget would pay for this pod
    stop_at: float | None = None  # when the provider should stop it, by this machine's clock


class Status(StrEnum):
    UP = "up"  # starting or running, and billing in full
    QUEUED = "queued"  # waiting in the provider's queue, with no deadline
    ENDED = "ended"  # no longer running, but its files can still be fetched at its address
    STOPPED = "stopped"
    BROKEN = "broken"
    TAKEN = "taken"  # outbid, preempted or being terminated; it may bill until it is terminated
    UNKNOWN = "unknown"  # its host did not answer


@dataclass(frozen=True)
class Listed:
    """A pod, as its provider lists it."""

    id: str
    name: str
    status: Status
    rate: float = 0.0  # dollars an hour right now, disk included
    address: Address | None = None
    gpu: str = ""
    location: str = ""
    created_at: float | None = None
    login_key: str | None = None  # the public key that it accepts, where the provider shows that
    detail: str = ""  # why it is queued, ended or broken
    pull_progress: str = ""  # the provider's latest line about an image that it is still pulling
    time_left: float | None = None  # seconds until the provider ends it
    billed_for: float | None = None  # seconds billed so far, if `rent` first waited at no cost
    stop_at: float | None = None  # when the provider will stop it, by this machine's clock
    ask_for_address: bool = False  # the listing has no address, so call `Provider.address`
    ask_for_log: bool = False  # the listing has no boot progress, so call `Provider.boot_progress`


_POD_NAME = re.compile(r"fleetd-([0-9a-f]{8})-[0-9a-f]{8}")


def pod_name(home_id: str, serial: str) -> str:
    return f"fleetd-{home_id}-{serial}"


def home_of(name: str) -> str | None:
    """The id of the home that named this pod, or None when it is not fleetd's."""
    match = _POD_NAME.fullmatch(name)
    return match[1] if match else None
