"""What an error of the database means for the user, and what to do about it."""

import shlex
import sqlite3

from fleetd.shared.home import Home
from fleetd.store.connection import StoreError

_DISK = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)
# SQLITE_ERROR is what a missing table or column gives.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_PRIMARY_CODE = 0xFF


def _code(error: StoreError) -> int:
    return getattr(error.orig, "sqlite_errorcode", 0) & _PRIMARY_CODE


def is_unwritable(error: StoreError) -> bool:
    """The database is probably whole, as on a full disk."""
    return _code(error) in _DISK


def explain(error: StoreError, home: Home) -> str:
    problem = f"the daemon can't use {home.database} ({error.orig}), so any pods are billing unattended."
    reap = "`fleetd reap --all` saves their results and ends them without the daemon."
    if is_unwritable(error):
        return f"{problem} Make room in {home.path}, and see that it can be written to; runs then go on. Or {reap}"
    if _code(error) not in _DAMAGE:
        return f"{problem} If another program has the file open, close it; runs then go on. Or {reap}"
    move = shlex.join(["mv", str(home.database), f"{home.database}.damaged"])
    return (
        f"{problem} The database is damaged. To get a working home back:\n"
        "  1. `fleetd reap --all` saves the pods' unfetched results under salvaged/, and terminates the pods.\n"
        "  2. `fleetd stop`\n"
        f"  3. `{move}`\n"
        "Then submit again. Cells that are in the results folders are reused. The list of past runs is lost."
    )
