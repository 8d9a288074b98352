"""The `ssh` provider: the user's own machines, reached as their `ssh` command would reach them."""

from typing import TYPE_CHECKING

from fleetd.providers.kind import Kind
from fleetd.providers.ssh.settings import HostsSettings
from fleetd.shared.kinds import Capabilities

if TYPE_CHECKING:
    from fleetd.providers.base import Provider
    from fleetd.providers.entry import Entry
    from fleetd.shared.home import Home
    from fleetd.shared.provider_settings import ProviderSettings


class HostsKind(Kind):
    name = "ssh"
    title = "your own hosts"
    capabilities = Capabilities(own_settings=HostsSettings)
    example_entry = "{hosts: [gpu1]}"
    shares_logins = True

    def open(self, settings: "ProviderSettings", key: str | None, home: "Home") -> "Provider":
        from fleetd.providers.ssh.client import Hosts
        from fleetd.remote.logins import Logins

        return Hosts(settings, home.id, Logins(home))

    def entry_model(self) -> "type[Entry]":
        from fleetd.providers.ssh.config import HostsEntry

        return HostsEntry


KIND = HostsKind()
