"""All rows live in one session, and every change is committed before the next `await`."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy.exc import DBAPIError
from sqlmodel import Session, SQLModel

from fleetd.store.schema import open_engine

StoreError = DBAPIError  # after one, nothing in memory can be trusted


class Connection:
    def __init__(self, path: Path | None, *, copy: bool = False) -> None:
        self.is_durable = path is not None and not copy
        self._engine = open_engine(path, copy=copy)
        self._session = Session(self._engine, expire_on_commit=False)
        self._sqlite: Any = self._session.connection().connection.driver_connection

    def close(self) -> None:
        self._session.close()
        self._engine.dispose()

    def add(self, *rows: SQLModel) -> None:
        """The rows have their keys on return."""
        self._session.add_all(rows)
        self._session.flush()

    def commit(self) -> None:
        self._session.commit()

    @property
    def has_changes(self) -> bool:
        session = self._session
        return bool(self._sqlite.in_transaction or session.dirty or session.new or session.deleted)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commits the changes that are made inside it. After an exception, every row is as it was before."""
        try:
            yield
            if self.has_changes:
                self.commit()
        except Exception:
            self._session.rollback()
            raise

    def _plain_rows(self, query: str, *values: object) -> list[Any]:
        """Tuples straight from SQLite, in half the time that SQLAlchemy's rows take."""
        self._session.flush()
        try:
            rows: list[Any] = self._sqlite.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise DBAPIError.instance(query, None, error, sqlite3.Error) from error
        return rows
