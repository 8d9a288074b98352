import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlmodel import SQLModel

from fleetd.shared.errors import UserError
from fleetd.shared.states import CellState
from fleetd.store.database import Store
from fleetd.store.moves import IllegalMove, move
from fleetd.store.schema import HEAD, migrations_folder, open_engine
from fleetd.store.tables import Cell


def test_the_migrations_build_the_tables_that_the_code_expects(tmp_path):
    assert ScriptDirectory(migrations_folder()).get_current_head() == HEAD
    with open_engine(tmp_path / "db").connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), SQLModel.metadata) == []
        assert connection.exec_driver_sql("PRAGMA synchronous").scalar() == 2


def test_a_newer_database_is_left_alone(tmp_path):
    Store(tmp_path / "db").close()
    with closing(sqlite3.connect(tmp_path / "db")) as db, db:
        db.execute("update alembic_version set version_num = '9999'")
    with pytest.raises(UserError, match="newer fleetd"):
        Store(tmp_path / "db")


def test_a_done_cell_stays_done():
    with pytest.raises(IllegalMove):
        move(Cell(state=CellState.DONE), CellState.QUEUED)
