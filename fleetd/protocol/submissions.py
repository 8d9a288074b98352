"""Requests that start work."""

from dataclasses import dataclass
from typing import TypedDict

from fleetd.protocol.base import Json, Request
from fleetd.shared.revision import Change
from fleetd.shared.spec import Credentials, Needs, ProviderSettings, Result, Submission


class Submitted(TypedDict):
    run: str
    attached: bool  # the run existed already
    event: int  # the id of the last event before this request
    spec: Json
    old_secrets: list[str]  # the names of those for which a live run keeps another value


@dataclass(frozen=True)
class Attach(Request[Submitted | None]):
    """Finds the live run of a grid, and sends it current credentials. Replies with None if there is no such run."""

    results: str
    digest: str
    credentials: Credentials


class OffersFound(TypedDict):
    offers: list[Json]
    cautions: list[str]


@dataclass(frozen=True)
class AskHosts(Request[OffersFound | None]):
    """Asks the user's own hosts what they offer. A run that is submitted within a few seconds reuses the logins.

    Replies with None unless every host answers promptly.
    """

    settings: ProviderSettings
    needs: Needs
    ssh_agent: str | None


@dataclass(frozen=True)
class Submit(Request[Submitted]):
    changes_state = True
    timeout_seconds = None

    submission: Submission  # without its cells
    cells_file: str  # a page of cells on each line, so that the daemon can read a large grid in steps


class LiveRunFound(TypedDict):
    run: str
    spec: Json
    digest: str
    version: int  # one more at each update
    spend: float
    is_ending: bool


@dataclass(frozen=True)
class FindLiveRun(Request[LiveRunFound | None]):
    results: str


@dataclass(frozen=True)
class Update(Request[Submitted | None]):
    """Replies with None, and changes nothing, if the run is ending or is no longer at the change's version."""

    changes_state = True
    timeout_seconds = None

    run: str  # an id
    submission: Submission  # as in `Submit`
    cells_file: str
    change: Change


@dataclass(frozen=True)
class CancelCells(Request[dict[str, int]]):
    """Replies with how many of the matching cells were queued, running, done and failed."""

    changes_state = True

    run: str  # an id
    where: list[str]
    dry_run: bool


class Retried(TypedDict):
    event: int  # the id of the last event before this request
    cells: int  # how many were queued
    old_secrets: list[str]  # as in `Submitted`


@dataclass(frozen=True)
class Retry(Request[Retried]):
    changes_state = True

    run: str
    credentials: Credentials
    budget: float | None
    kept: dict[str, Result]  # by cell id: results that had failed a check and now pass, so they need not run again
