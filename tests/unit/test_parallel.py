"""The `parallel` key, the sharing of a pod's time, and what is said of a cell that runs out of memory."""

import json
import re

import pytest

from fleetd.billing.sharing import seconds_covered, split_evenly
from fleetd.planner.memory import Shortage, what_ran_out, with_advice
from fleetd.shared.errors import UserError
from fleetd.shared.link import Marker
from fleetd.shared.offers import Offer

BASE = "matrix: {n: [1, 2]}\nrun: 'true'\n"
A40 = Offer("a40", "A40", 1, 48, 0.4)


def test_parallel_can_be_overridden_and_changes_neither_ids_nor_pools(load):
    grid = load(BASE + "parallel: 8\noverrides: [{when: {n: 2}, parallel: 2}]")
    assert [grid.spec.specs[cell.variant].parallel for cell in grid.cells] == [8, 2]
    assert [cell.id for cell in grid.cells] == [cell.id for cell in load(BASE).cells]
    assert len(grid.spec.pools) == 1


@pytest.mark.parametrize("value", ["0", "-1", "true", "auto", "2.5", "[2]", "100000"])
def test_a_bad_parallel_is_refused_with_what_it_means(load, value):
    with pytest.raises(UserError, match=r"parallel.*cells (run )?at once"):
        load(BASE + f"parallel: {value}")


def test_each_moment_is_split_among_the_cells_that_run_in_it():
    spans = [(0, 12), (6, 12), (9, 15), (20, 21), (5, 5), (8, 7)]
    assert split_evenly(spans) == [8.5, 2.5, 4, 1, 0, 0]
    assert seconds_covered(spans) == 16


@pytest.mark.parametrize(
    ("log", "shortage"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", Shortage.GPU),
        ("RuntimeError: CUDA error: out of memory\nFor debugging consider CUDA_LAUNCH_BLOCKING=1", Shortage.GPU),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", Shortage.GPU),
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes", Shortage.GPU),
        ("ValueError: No available memory for the cache blocks.\nRuntimeError: Engine failed", Shortage.GPU),
        ("MemoryError", Shortage.HOST),
        ("numpy._core._exceptions._ArrayMemoryError: Unable to allocate 74.5 GiB for an array", Shortage.HOST),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", Shortage.HOST),
        ("terminate called after throwing an instance of 'std::bad_alloc'", Shortage.HOST),
        ("CUDA out of memory, so the batch is halved\nKeyError: 'answer'", None),
        ("RESOURCE_EXHAUSTED: quota exceeded", None),
        ("AssertionError: the room is too small", None),
    ],
)
def test_the_end_of_the_log_says_which_memory_ran_out(log, shortage):
    assert what_ran_out(Marker(0, 1, code=1), f"exited with status 1\n{log}") == shortage


def test_a_killed_cell_is_put_down_to_memory_unless_fleetd_killed_it():
    error = "exited with status 137 (killed, often for lack of memory)"
    assert what_ran_out(Marker(0, 1, 137, out_of_memory=True), error) == Shortage.HOST
    assert what_ran_out(Marker(0, 1, 137), error) == Shortage.PROBABLY_HOST
    assert what_ran_out(Marker(0, 1, 137, "timeout"), "hit its timeout of 1s") is None


def pasted(load, text, shortage, offer=A40):
    """The needs of each cell, once the grid has the line that its first cell's error gives."""
    grid = load(text)
    has_overrides = bool(grid.spec.variants)
    needs = grid.spec.specs[grid.cells[0].variant].needs
    error = with_advice("it failed\nlog", shortage, grid.cells[0].params, offer, needs, has_overrides=has_overrides)
    (line,) = re.findall("`(.*)`$", error.splitlines()[0])
    edited = load(f"{text}\n{line}\n")
    assert [cell.id for cell in edited.cells] == [cell.id for cell in grid.cells]
    return [edited.spec.specs[cell.variant].needs for cell in edited.cells]


@pytest.mark.parametrize(
    "value", ["org/model-7B", "1.10", "null", "no", "a, b: {c}", 'say "hi" #1', "é 😀", "two\nlines", "*", "-1", "a\\b"]
)
def test_the_overrides_line_is_valid_when_pasted_and_selects_only_that_cell(load, value):
    text = f"matrix: {{model: [{json.dumps(value, ensure_ascii=False)}, other]}}\nrun: 'true'\n"
    first, other = pasted(load, text + "pods: {provider: runpod, gpu: A40}", Shortage.GPU)
    assert (first.min_vram, first.gpu, other.min_vram, other.gpu) == (80, (), None, ("A40",))


def test_the_line_fits_under_existing_overrides_and_names_fields_of_records(load):
    text = (
        "matrix: {model: [{id: a}, {id: b, rev: x}]}\nrun: 'true'\npods: {provider: runpod}\n"
        "overrides:\n- {when: {model_id: a}, pods: {min_ram: 100GB}}"
    )
    assert [needs.min_ram for needs in pasted(load, text, Shortage.HOST)] == [200, None]


def test_beyond_the_largest_card_the_line_asks_for_more_cards(load):
    first, _ = pasted(load, BASE + "pods: {provider: runpod}", Shortage.GPU, Offer("b", "B200", 1, 180, 6))
    assert first.min_gpus == 2
