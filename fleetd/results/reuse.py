"""Finds the cells that already have a result, and says why others would run again."""

from collections import Counter
from collections.abc import Sequence

from fleetd.results.folder import Manifest, ResultsFolder
from fleetd.shared.spec import CellSpec, Recipe, RunSpec
from fleetd.shared.text import count


def _changes(old: Recipe, new: Recipe) -> list[str]:
    keys = [f'"{key}"' for key in Recipe.model_fields if key != "files" and getattr(old, key) != getattr(new, key)]
    return keys + sorted(name for name in old.files | new.files if old.files.get(name) != new.files.get(name))


def reuse(
    folder: ResultsFolder, spec: RunSpec, cells: Sequence[CellSpec], hidden: Sequence[str], *, keep_done: bool
) -> tuple[list[CellSpec], list[str]]:
    """The cells, with the results that stand, and a note for each reason that others don't."""
    earlier: dict[frozenset[tuple[str, str]], list[tuple[str, Manifest]]] = {}
    for name, manifest in folder.manifests():
        earlier.setdefault(frozenset(manifest.params.items()), []).append((name, manifest))
    reasons: Counter[str] = Counter()
    merged = []
    for cell in cells:
        if not earlier or not (found := earlier.get(frozenset(cell.params.items()))):
            merged.append(cell)
            continue
        name, manifest = max(found, key=lambda entry: (entry[1].id == cell.id, entry[1].started_at))
        only_files = manifest.recipe.model_copy(update={"files": spec.recipe.files}) == spec.recipe
        result = None
        if manifest.id == cell.id or (keep_done and only_files):
            if not (result := folder.result(name, manifest, spec.outputs, hidden)):
                reasons["its stored outputs are missing or changed"] += 1
        else:
            changes = _changes(manifest.recipe, spec.recipe)
            what = ", ".join(changes[:5]) + (f" and {len(changes) - 5} more" if len(changes) > 5 else "")
            reasons[f"{what} changed" + " (--keep-done keeps the results)" * only_files] += 1
        merged.append(cell.model_copy(update={"result": result}))
    return merged, [f"{count(number, 'finished cell')} will run again: {why}" for why, number in reasons.items()]
