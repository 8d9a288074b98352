"""The home's config.yaml, and the provider keys in the environment."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from fleetd.grid.document import Document
from fleetd.grid.schema import Dollars, Section, Text, Texts, listed
from fleetd.shared.errors import UserError
from fleetd.shared.files import expand_home
from fleetd.shared.kinds import KINDS
from fleetd.shared.spec import ProviderSettings
from fleetd.shared.text import suggestion

_BUILT_IN = {
    name: ProviderSettings(name=name, kind=name, api_url=kind.api_url)
    for name, kind in KINDS.items()
    if name == "local" or kind.api_url
}
_HOST = re.compile(r"([^\s@/-][^\s/]*@)?([\w][\w.-]*|\[[0-9a-fA-F:]+\])(:(?P<port>[0-9]{1,5}))?")


def _listen(text: object) -> tuple[str, int]:
    match = re.fullmatch(r"\[?([\w.:-]+)\]?:([0-9]{1,5})", str(text))
    if not match or int(match[2]) > 65535:
        raise ValueError(f'"{text}" is not an address such as 127.0.0.1:9847')
    return match[1], int(match[2])


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"[\s?#@]", text):
        raise ValueError("must be an address such as https://api.runpod.io/v2, with no key in it")
    return text.rstrip("/")


def _host(text: str) -> str:
    match = _HOST.fullmatch(text)
    if not match or not 0 < int(match["port"] or 22) <= 65535:
        raise ValueError(f'"{text}" is not a host such as gpu1 or me@gpu2:2222')
    return text


def _hosts(hosts: list[str]) -> list[str]:
    if len(set(map(_host, hosts))) < len(hosts):
        raise ValueError("a host is listed twice; remove one")
    return hosts


class _Provider(Section):
    kind: Text | None = None
    api_url: Annotated[str, AfterValidator(_url)] | None = None
    hosts: Annotated[Texts, AfterValidator(_hosts)] = []
    identity_file: Text | None = None
    known_hosts: Text | None = None
    min_reliability: Annotated[float, Field(ge=0, le=1)] = 0
    min_download: Annotated[float, Field(ge=0, le=1e6)] = 0


def _webhook(text: str) -> str:
    # The address is a secret, so no message repeats it.
    if not re.fullmatch(r"https?://[^\s/?#]+[!-~]*", text):
        raise ValueError("must be an address that begins with https:// or http://")
    return text


def _format(text: str) -> str:
    if text.lower() not in ("json", "slack", "ntfy"):
        raise ValueError(f'"{text}" is not one of json, slack and ntfy')
    return text.lower()


class Recipient(Section):
    webhook: Annotated[str, AfterValidator(_webhook)] | None = None
    format: Annotated[str, AfterValidator(_format)] | None = None
    command: Text | None = None

    @property
    def label(self) -> str:
        return (
            f"the webhook at {re.split('[/?#]', self.webhook)[2].rpartition('@')[2]}" if self.webhook else "the command"
        )


def _recipients(entries: list[Recipient]) -> list[Recipient]:
    if not all(entry.webhook or entry.command for entry in entries):
        raise ValueError('each entry needs a "webhook" or a "command"')
    webhooks = [entry.model_copy(update={"command": None}) for entry in entries if entry.webhook]
    return webhooks + [Recipient(command=entry.command) for entry in entries if entry.command]


class _Limits(Section):
    budget: Dollars | None = None


class _ConfigFile(Section):
    listen: Annotated[tuple[str, int], BeforeValidator(_listen)] = ("127.0.0.1", 9847)
    providers: Annotated[dict[str, _Provider], BeforeValidator(lambda value: value or {})] = {}
    limits: _Limits = _Limits()
    notify: Annotated[list[Recipient], BeforeValidator(listed), AfterValidator(_recipients)] = []


@dataclass(frozen=True)
class Config:
    path: Path
    listen: tuple[str, int]
    providers: dict[str, ProviderSettings]
    budget: float | None
    named: frozenset[str]  # the providers that the file itself lists
    notify: list[Recipient]

    def worth_asking(self, environ: Mapping[str, str]) -> list[ProviderSettings]:
        """Less the clouds that the user shows no sign of using, as long as some cloud is left."""
        every = list(self.providers.values())
        used = [each for each in every if each.name in self.named or has_key(each, environ)]
        return used if any(each.paid for each in used) else every

    def provider(self, name: str) -> ProviderSettings:
        if name in self.providers:
            return self.providers[name]
        advice = suggestion(name, self.providers) or (
            f"; use one of {', '.join(self.providers)}, or describe your own hosts in {self.path}"
        )
        raise UserError(f'unknown provider "{name}"{advice}')


def load_config(path: Path) -> Config:
    parsed, providers = _ConfigFile(), dict(_BUILT_IN)
    if path.exists():
        document = Document(path)
        parsed = document.validate(_ConfigFile)
        providers |= {name: _settings(document, name, entry) for name, entry in parsed.providers.items()}
    return Config(path, parsed.listen, providers, parsed.limits.budget, frozenset(parsed.providers), parsed.notify)


def _settings(document: Document, name: str, entry: _Provider) -> ProviderSettings:
    place, kind = ("providers", name), entry.kind or name
    if kind not in KINDS:
        advice = suggestion(kind, KINDS, 0.75) or '; for your own machines write "kind: ssh"'
        raise document.error(
            (*place, "kind"), f'provider "{name}": this version has the kinds {", ".join(KINDS)}{advice}'
        )
    given: dict[str, Any] = entry.model_dump(exclude_unset=True, exclude={"kind"})
    for key in given.keys() - KINDS[kind].settings:
        raise document.error((*place, key), f'"{key}" does not apply to a {kind} provider; remove it')
    if kind == "ssh" and not entry.hosts:
        raise document.error(place, f'provider "{name}" needs "hosts", such as [gpu1, me@gpu2:2222]')
    for key in given.keys() & {"identity_file", "known_hosts"}:
        given[key] = str(document.path.parent / expand_home(given[key]))
    defaults = _BUILT_IN[kind].model_dump() if kind in _BUILT_IN else {}
    return ProviderSettings.model_validate(defaults | given | {"name": name, "kind": kind})


def has_key(provider: ProviderSettings, environ: Mapping[str, str]) -> bool:
    return provider.key_variable is None or bool(environ.get(provider.key_variable, "").strip())


def provider_key(provider: ProviderSettings, environ: Mapping[str, str]) -> str | None:
    """The key from the environment; None for a provider that needs none."""
    if (variable := provider.key_variable) is None:
        return None
    key = environ.get(variable, "").strip()
    if not key:
        raise UserError(f"{variable} is not set. Export your {provider.name} API key under that name.")
    if not re.fullmatch(r"[!-~]+", key):
        raise UserError(f"{variable} holds spaces or unusual characters. Copy the key again.")
    return key
