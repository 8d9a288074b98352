"""Provider keys in the environment, and keeping them out of all else."""

from collections.abc import Mapping

KEY_VARIABLES = {"runpod": "RUNPOD_API_KEY", "lambda": "LAMBDA_API_KEY", "vast": "VAST_API_KEY"}


def all_keys(environ: Mapping[str, str]) -> set[str]:
    """Every provider key in the environment that is long enough to search for."""
    keys = {environ.get(variable, "").strip() for variable in KEY_VARIABLES.values()}
    return {key for key in keys if len(key) >= 8}


def without_keys(environ: Mapping[str, str]) -> dict[str, str]:
    keys = all_keys(environ)
    return {
        name: value
        for name, value in environ.items()
        if name not in KEY_VARIABLES.values() and not any(key in value for key in keys)
    }
