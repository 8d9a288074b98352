"""The SSH link to a pod, and the shell scripts that run there."""

from importlib import resources


def script(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text()


def start_command(kind: str) -> str:
    """With no comments or indentation, because providers limit its length."""
    lines = (line.strip() for line in (script("watchdog.sh") + script(f"{kind}.sh")).splitlines())
    return "".join(f"{line}\n" for line in lines if line and not line.startswith("#"))
