"""Adding a provider takes a folder and an entry in the registry, and no other change."""

import shutil
from pathlib import Path

import pytest

import fleetd

SOURCE = Path(fleetd.__file__).parent
KIND = """
from fleetd.providers.kind import Kind
from fleetd.shared.kinds import Capabilities


class NimbusKind(Kind):
    name = "nimbus"
    title = "Nimbus"
    capabilities = Capabilities(key_variable="NIMBUS_API_KEY", is_this_machine=True)

    def open(self, settings, key, home):
        from fleetd.providers.nimbus.client import Nimbus

        return Nimbus(home, key)

    def entry_model(self):
        from fleetd.providers.entry import Entry

        return Entry


KIND = NimbusKind()
"""
CLIENT = """
from fleetd.providers.local.client import Local


class Nimbus(Local):
    def __init__(self, home, key):
        super().__init__(home)
        self._key = key

    async def rent(self, order):
        (self._home.path.parent / "rented_with").write_text(self._key)
        return await super().rent(order)
"""


def install_with_nimbus(folder):
    """Copy fleetd into `folder`, and add a provider to the copy."""
    package = shutil.copytree(SOURCE, folder / "fleetd")
    shutil.copytree(SOURCE.parent / "migrations", folder / "migrations")
    (package / "providers/nimbus").mkdir()
    (package / "providers/nimbus/__init__.py").write_text(KIND)
    (package / "providers/nimbus/client.py").write_text(CLIENT)
    registry = package / "providers/registry.py"
    text = registry.read_text().replace("from fleetd.providers import ", "from fleetd.providers import nimbus, ")
    registry.write_text(text.replace("modal.KIND,", "modal.KIND, nimbus.KIND,"))


@pytest.mark.slow
def test_a_new_provider_is_unknown_until_it_is_registered_and_then_runs_a_grid(user, tmp_path):
    user.configure(lab={"kind": "nimbus"})
    user.grid(run='echo "key: ${NIMBUS_API_KEY-hidden}" >"$FLEETD_OUT/key.txt"', pods={"provider": "lab", "max": 1})
    assert 'provider "lab": this version has the kinds local, ' in user.submit(code=2).stderr

    install_with_nimbus(tmp_path / "install")
    user.env["PYTHONPATH"] = str(tmp_path / "install")
    assert "NIMBUS_API_KEY is not set" in user.submit(code=2).stderr

    user.env["NIMBUS_API_KEY"] = "the-nimbus-key"
    user.submit()
    assert (user.folder / "rented_with").read_text() == "the-nimbus-key"
    assert [path.read_text() for path in user.project.rglob("key.txt")] == ["key: hidden\n"] * 2
