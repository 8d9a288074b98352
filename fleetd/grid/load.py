"""Reads a grid file, and merges it with the flags and the config."""

import hashlib
import json
import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fleetd.grid import bundle
from fleetd.grid.config import Config, provider_key
from fleetd.grid.document import Document
from fleetd.grid.estimate import estimate_all
from fleetd.grid.matrix import Params, expand
from fleetd.grid.schema import DEFAULT_CANARY, GridFile
from fleetd.shared.errors import UserError
from fleetd.shared.keys import KEY_VARIABLES, all_keys, without_keys
from fleetd.shared.spec import (
    CellSpec,
    Credentials,
    Needs,
    ProviderSettings,
    Recipe,
    RunSpec,
)
from fleetd.shared.text import VARIABLE, variable_name

DEFAULT_PAID_PODS = 4
DEFAULT_IMAGES = {"runpod": "runpod/pytorch:1.0.3-cu1281-torch291-ubuntu2404"}
DEFAULT_IMAGE_CUDA = "12.8"  # on an older driver the default image's container never starts
# A shell sets these itself, and some refuse to be given them.
_NOT_INHERITED = {"_", "PWD", "OLDPWD", "SHLVL", "SHELLOPTS", "BASHOPTS", "UID", "EUID", "PPID", "FLEETD_TAG"}


@dataclass(frozen=True)
class Flags:
    provider: str | None = None
    max_pods: int | None = None
    budget: float | None = None


@dataclass(frozen=True)
class Grid:
    document: Document
    spec: RunSpec  # `max_pods` is 0 where it depends on the slots there are
    cells: list[CellSpec]

    @property
    def digest(self) -> str:
        return _hash([self.spec.provider.name, self.spec.outputs, sorted(cell.id for cell in self.cells)])


def load_grid(
    path: Path, flags: Flags, config: Config, environ: Mapping[str, str], archive: IO[bytes], home: Path
) -> Grid:
    """Check everything that can be checked here, and write the files to ship to `archive`."""
    document = Document(path / "grid.yaml" if path.is_dir() else path)
    grid = document.validate(GridFile)
    params = expand(document, grid.matrix, grid.exclude)
    _check_variables(document, grid, params[0], environ)
    provider = _provider(document, grid, flags, config)
    needs = _needs(grid, provider, environ)
    estimates = _estimates(document, grid, params)

    file = document.path.parent.resolve() / document.path.name
    name = grid.name or (file.parent.name if file.stem == "grid" else file.stem) or "grid"
    results = _results_folder(document, file.parent / Path(grid.results or f"results/{name}").expanduser())
    shipped = bundle.select(document, grid.files, skip=[results, home])
    digests = bundle.pack(shipped, archive, all_keys(environ))
    digests.pop(file.name, None)

    recipe = Recipe(run=grid.run, setup=grid.setup, check=grid.check, env=grid.env, image=needs.image, files=digests)
    spec = RunSpec(
        name=name,
        results=str(results),
        recipe=recipe,
        provider=provider,
        needs=needs,
        max_pods=flags.max_pods or grid.pods.max or (DEFAULT_PAID_PODS if provider.paid else 0),
        budget=flags.budget or grid.limits.budget or config.budget,
        outputs=tuple(grid.outputs),
        secrets=tuple(grid.secrets),
        retries=grid.retries,
        timeout=grid.timeout,
        canary=(DEFAULT_CANARY * provider.paid if grid.canary is None else grid.canary) or None,
        boot_timeout=grid.pods.boot_timeout,
        setup_timeout=grid.pods.setup_timeout,
        lease=grid.limits.lease,
        stall=grid.limits.stall,
        git_commit=_git_commit(file.parent),
    )
    # Unset fields are left out, so that a field added later changes no stored cell's id.
    salt = _hash(recipe.model_dump(exclude_defaults=True))
    cells = [
        CellSpec(id=_hash([salt, values]), params=values, estimate=estimate)
        for values, estimate in zip(params, estimates, strict=True)
    ]
    return Grid(document, spec, cells)


def gather_credentials(spec: RunSpec, environ: Mapping[str, str], document: Document | None = None) -> Credentials:
    for index, name in enumerate(spec.secrets):
        if not environ.get(name):
            message = f"secret {name} is not set; export it in this shell first"
            raise document.error(("secrets", index), message) if document else UserError(message)
    return Credentials(
        key=provider_key(spec.provider, environ),
        secrets={name: environ[name] for name in spec.secrets},
        environ=_inherited(environ) if spec.provider.kind == "local" else {},
        ssh_agent=environ.get("SSH_AUTH_SOCK"),
    )


def _inherited(environ: Mapping[str, str]) -> dict[str, str]:
    # A value that is not UTF-8 can't be stored as JSON, so it is left out.
    return {
        name: value
        for name, value in without_keys(environ).items()
        if name not in _NOT_INHERITED and not re.search("[\ud800-\udfff]", name + value)
    }


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _check_variables(document: Document, grid: GridFile, params: Params, environ: Mapping[str, str]) -> None:
    taken = {variable_name(axis): "an axis" for axis in params}
    keys = all_keys(environ)
    entries: list[tuple[str, str | int, str, str]] = [("env", name, name, text) for name, text in grid.env.items()]
    entries += [("secrets", index, name, environ.get(name, "")) for index, name in enumerate(grid.secrets)]
    for section, position, name, value in entries:
        if not VARIABLE.fullmatch(name):
            problem = "each entry must be a variable's name, such as HF_TOKEN"
        elif name in KEY_VARIABLES.values() or any(key in value for key in keys):
            problem = f"{name} would put your provider key on the pods; remove it"
        elif name.startswith("FLEETD_"):
            problem = f"{name} is reserved for fleetd; rename it"
        elif name in taken:
            problem = f"{name} is already {taken[name]}; rename one"
        elif section == "env" and name == "PATH" and "$" in value:
            problem = 'values are not expanded; put "export PATH=..." in "setup" instead'
        else:
            taken[name] = f'in "{section}"'
            continue
        raise document.error((section, position), f"{section}: {problem}")
    for section in ("matrix", "setup", "check", "run"):
        if any(key in str(getattr(grid, section)) for key in keys):
            raise document.error((section,), f"{section}: this would put your provider key on the pods; remove it")


def _provider(document: Document, grid: GridFile, flags: Flags, config: Config) -> ProviderSettings:
    if flags.provider:
        return config.provider(flags.provider)
    if grid.pods.provider is None and grid.pods.gpu:
        raise document.error(
            ("pods", "gpu"),
            'a grid that names a GPU must name a provider; add "provider: runpod" (or local) to pods',
        )
    try:
        return config.provider(grid.pods.provider or "local")
    except UserError as error:
        raise document.error(("pods", "provider"), str(error)) from None


def _needs(grid: GridFile, provider: ProviderSettings, environ: Mapping[str, str]) -> Needs:
    pods = grid.pods
    visible = environ.get("CUDA_VISIBLE_DEVICES") if provider.kind == "local" else None
    if provider.kind == "local" and pods.provider not in (None, provider.name):
        # `--provider local` on another provider's grid is a smoke test: it takes what this machine has.
        return Needs(visible_gpus=visible)
    default_image = DEFAULT_IMAGES.get(provider.kind)
    least, most = pods.gpus or (None, None)
    return Needs(
        gpu=tuple(pods.gpu),
        min_gpus=least,
        max_gpus=most,
        min_vram=pods.min_vram,
        min_ram=pods.min_ram,
        max_price=pods.max_price,
        min_cuda=pods.min_cuda or (DEFAULT_IMAGE_CUDA if default_image and not pods.image else None),
        image=(pods.image or default_image) if default_image else None,
        registry=pods.registry,
        disk=pods.disk,
        visible_gpus=visible,
    )


def _estimates(document: Document, grid: GridFile, params: list[Params]) -> list[float] | list[None]:
    if grid.estimate is None:
        return [None] * len(params)
    try:
        return estimate_all(grid.estimate, params)
    except ValueError as error:
        raise document.error(("estimate",), f"estimate: {error}") from None


def _results_folder(document: Document, path: Path) -> Path:
    path = path.resolve()
    existing = next(folder for folder in (path, *path.parents) if os.path.exists(folder))  # noqa: PTH110
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise document.error(
            ("results",), f'can\'t keep results in {path}: {existing} is not a writable folder; set "results"'
        )
    if document.path.resolve().is_relative_to(path):
        raise document.error(("results",), "results: must not hold the grid file; give it a folder of its own")
    return path


def _git_commit(folder: Path) -> str | None:
    try:
        found = subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return found.stdout.strip() if found.returncode == 0 else None
