import pytest

from tests.sim.history import new_history


@pytest.fixture
def h():
    with new_history() as history:
        yield history
