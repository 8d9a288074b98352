"""Where an image keeps a `setup` that was run when it was built."""

from fleetd.shared.spec import RunSpec

POD_FOLDER = "/fleetd"  # on a rented pod


def baked_exports(spec: RunSpec) -> str:
    """The file of what it exported, as seen from the working folder."""
    return f"../baked/{spec.setup_id}"


def unless_baked(spec: RunSpec) -> str:
    """The grid's `setup`, for a pod. It all goes on the first line, so that errors keep their line numbers."""
    if not spec.recipe.setup:
        return "true"
    file, say = baked_exports(spec), 'echo "fleetd: the image holds this setup, so it is skipped"'
    return f"if [ -f {file} ]; then . {file}; {say}; exit 0; fi; {spec.recipe.setup}"
