"""How a provider's folder describes itself to the registry.

Every command imports every kind, so a kind imports its client and its config model only when they are asked for.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fleetd.shared.errors import UserError
from fleetd.shared.kinds import Capabilities, Image

if TYPE_CHECKING:
    from fleetd.providers.base import Provider
    from fleetd.providers.entry import Entry
    from fleetd.shared.home import Home
    from fleetd.shared.provider_settings import ProviderSettings

# All container clouds run the same image by default, so that their results are comparable.
DEFAULT_IMAGE = Image("runpod/pytorch:1.0.3-cu1281-torch291-ubuntu2404", cuda="12.8")


class Kind(ABC):
    name: str  # as written after `kind:` in the config
    title: str  # as written in a sentence
    capabilities: Capabilities
    api_url: str | None = None  # the default
    example_entry: str | None = None  # None if the provider works with no entry in the config
    shares_logins = False  # if True, a running daemon fetches the offers for `submit`. Only for a kind with no key
    lifetime_advice: str | None = None  # how the user can let a pod run for longer

    @abstractmethod
    def open(self, settings: "ProviderSettings", key: str | None, home: "Home") -> "Provider":
        """Create a client. This makes no network call."""

    @abstractmethod
    def entry_model(self) -> "type[Entry]":
        """The model that validates this kind's entry in the config."""

    def defaults(self) -> dict[str, Any]:
        """Defaults for the entry. They are read in the user's shell, because the daemon's environment may differ."""
        return {"api_url": self.api_url}

    def plan_warnings(self, settings: "ProviderSettings") -> list[str]:
        """Lines for `plan` and `submit` to show."""
        return []

    def has_key(self, environ: Mapping[str, str]) -> bool:
        variable = self.capabilities.key_variable
        return variable is None or bool(environ.get(variable, "").strip())

    def read_key(self, provider_name: str, environ: Mapping[str, str]) -> str | None:
        """The account's key, or None if this kind needs no key."""
        variable = self.capabilities.key_variable
        if variable is None:
            return None
        if not self.has_key(environ):
            raise UserError(f"{variable} is not set. Export your {provider_name} API key under that name.")
        return environ[variable].strip()
