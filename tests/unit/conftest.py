import io

import pytest

from fleetd.grid.config import load_config
from fleetd.grid.load import Flags, load_grid, open_grid

KEY = {"RUNPOD_API_KEY": "rpa_0123456789"}


@pytest.fixture
def load(tmp_path):
    """`beside` holds the other files of the project."""

    def load(text, beside=None, environ=KEY, archive=None, **flags):
        for name, content in ({"grid.yaml": text} | (beside or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        config = load_config(tmp_path / "none.yaml")
        return load_grid(
            open_grid(tmp_path), Flags(**flags), config, environ, archive or io.BytesIO(), tmp_path / "home"
        )

    return load
