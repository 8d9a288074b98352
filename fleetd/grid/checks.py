"""Mistakes in a grid's variables and commands that can be caught before anything is rented."""

import subprocess
from collections.abc import Mapping

from fleetd.grid.document import Document, Place
from fleetd.grid.matrix import Params
from fleetd.grid.schema import GridFile
from fleetd.shared.keys import KEY_VARIABLES, all_keys
from fleetd.shared.text import VARIABLE, variable_name

_LEAK = "would put your provider key on the pods; remove it"
# An old bash, as on macOS, would reject what a pod's accepts.
_PARSE = '((BASH_VERSINFO[0] < 4)) || exec "$BASH" -O extglob -n'


def check_variables(document: Document, grid: GridFile, params: Params, environ: Mapping[str, str]) -> None:
    taken, keys = {variable_name(axis): "an axis" for axis in params}, all_keys(environ)
    entries: list[tuple[Place, str, str]] = [(("env", name), name, text) for name, text in grid.env.items()]
    for number, rule in enumerate(grid.overrides):
        entries += [(("overrides", number, "env", name), name, text) for name, text in rule.env.items()]
    entries += [(("secrets", index), name, environ.get(name, "")) for index, name in enumerate(grid.secrets)]
    for place, name, value in entries:
        section = place[-2]
        if not VARIABLE.fullmatch(name):
            problem = "each entry must be a variable's name, such as HF_TOKEN"
        elif name in KEY_VARIABLES.values() or any(key in value for key in keys):
            problem = f"{name} {_LEAK}"
        elif name.startswith("FLEETD_"):
            problem = f"{name} is reserved for fleetd; rename it"
        elif name in taken and not (section == "env" and taken[name] == 'in "env"'):
            problem = f"{name} is already {taken[name]}; rename one"
        elif section == "env" and name == "PATH" and "$" in value:
            problem = 'values are not expanded; put "export PATH=..." in "setup" instead'
        else:
            taken[name] = f'in "{section}"'
            continue
        raise document.error(place, f"{section}: {problem}")
    if keys and any(key in str(grid.matrix) for key in keys):
        raise document.error(("matrix",), f"matrix: this {_LEAK}")


def check_commands(document: Document, grid: GridFile, environ: Mapping[str, str]) -> None:
    commands: dict[Place, str | None] = {(key,): getattr(grid, key) for key in ("setup", "check", "prepare", "run")}
    if grid.service:
        commands |= {("service", "run"): grid.service.run, ("service", "ready"): grid.service.ready}
    for place, command in commands.items():
        if command and any(key in command for key in all_keys(environ)):
            raise document.error(place, f"{place[0]}: this {_LEAK}")
        if command and (complaint := _syntax_error(command)):
            raise document.error(place, f"{place[0]}: the shell can't read this ({complaint})")


def _syntax_error(command: str) -> str | None:
    try:
        parsed = subprocess.run(["bash", "-c", _PARSE], input=command.encode(), capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    lines = [line for line in parsed.stderr.decode(errors="replace").splitlines() if ": line " in line]
    return "its " + lines[0].partition(": ")[2] if parsed.returncode and lines else None
