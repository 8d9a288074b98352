"""Finds the cells that already have a result, and says why others would run again."""

from collections import Counter
from collections.abc import Sequence

from fleetd.results.folder import Manifest, ResultsFolder
from fleetd.shared.spec import CellSpec, Past, Recipe, RunSpec
from fleetd.shared.text import count

_HISTORY = 2000


def _changes(old: Recipe, new: Recipe) -> list[str]:
    keys = [f'"{key}"' for key in Recipe.model_fields if key != "files" and getattr(old, key) != getattr(new, key)]
    return keys + sorted(name for name in old.files | new.files if old.files.get(name) != new.files.get(name))


def reuse(
    folder: ResultsFolder,
    spec: RunSpec,
    cells: Sequence[CellSpec],
    hidden: Sequence[str],
    *,
    keep_done: bool,
    rerun: bool,
) -> tuple[list[CellSpec], list[Past], list[str]]:
    """The cells with the results that stand, the times of the other results, and why those don't stand."""
    earlier: dict[frozenset[tuple[str, str]], list[tuple[str, Manifest]]] = {}
    for name, manifest in folder.manifests():
        earlier.setdefault(frozenset(manifest.params.items()), []).append((name, manifest))
    reasons: Counter[str] = Counter()
    merged, recipes = [], [each.recipe for each in spec.specs]
    for cell in cells:
        if rerun or not earlier or not (found := earlier.get(frozenset(cell.params.items()))):
            merged.append(cell)
            continue
        name, manifest = max(found, key=lambda entry: (entry[1].id == cell.id, entry[1].started_at))
        only_files = manifest.recipe.model_copy(update={"files": spec.recipe.files}) == recipes[cell.variant]
        result = None
        if manifest.id == cell.id or (keep_done and only_files):
            if not (result := folder.result(name, manifest, spec.outputs, hidden)):
                reasons["its stored outputs are missing or changed"] += 1
        else:
            changes = _changes(manifest.recipe, recipes[cell.variant])
            what = ", ".join(changes[:5]) + (f" and {len(changes) - 5} more" if len(changes) > 5 else "")
            reasons[f"{what} changed" + " (--keep-done keeps the results)" * only_files] += 1
        merged.append(cell.model_copy(update={"result": result}))
    standing = {cell.result.folder for cell in merged if cell.result}
    others = [manifest for found in earlier.values() for name, manifest in found if name not in standing]
    latest = sorted(others, key=lambda manifest: manifest.started_at)[-_HISTORY:]
    history = [Past(params=each.params, seconds=each.seconds, gpu=each.gpu) for each in latest]
    notes = [f"{count(number, 'finished cell')} will run again: {why}" for why, number in reasons.items()]
    return merged, history, notes
