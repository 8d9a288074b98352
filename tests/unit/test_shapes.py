"""Every way to write a grid's cells, and the files that they come from."""

import csv
import io
import itertools
import json
import math
import resource
import subprocess
import sys
from decimal import Decimal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fleetd.grid import ranges
from fleetd.shared.errors import UserError
from fleetd.shared.text import exports

RUN = 'run: echo "$model" "$lr"\n'
ROWS = [{"model": "café, gpt", "lr": "1e-5"}, {"model": "b", "lr": "0.10"}]
CSV = 'model,lr\n"café, gpt",1e-5\nb,0.10\n'
seeded = settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck))
texts = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=12) | st.sampled_from(
    ["1e-5", "3.10", "010", "no", "1:30", "~", "$(id)", "a'b\"c", "{{ x }}", " a ", "-n"]
)


def values(grid):
    return [cell.params for cell in grid.cells]


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        ("{from: 1, to: 3}", "1 2 3"),
        ("{from: 0.1, to: 0.3, step: 0.1}", "0.1 0.2 0.3"),
        ("{from: 0, to: 1, step: 0.25}", "0 0.25 0.5 0.75 1"),
        ("{from: 0.0, to: 1.2, step: 0.5}", "0.0 0.5 1.0"),
        ("{from: 10, to: -10, step: -10}", "10 0 -10"),
        ("{from: 08, to: 10}", "08 09 10"),
        ("{from: 1000, to: 8000, factor: 2}", "1000 2000 4000 8000"),
        ("{from: 1e-5, to: 1e-3, factor: 10}", "1e-5 1e-4 1e-3"),
        ("{from: 1, to: 0.25, factor: 0.5}", "1 0.5 0.25"),
        ("3.10", "3.10"),
        ("{lines: revs.txt}", "main 010"),
        ("{glob: ckpt/step-*}", "ckpt/step-500 ckpt/step-1000"),
    ],
)
def test_an_axis(load, axis, expected):
    beside = {"revs.txt": "\ufeffmain \r\n\r\n010\r\n", "ckpt/step-1000/w": "", "ckpt/step-500/w": ""}
    assert values(load(f"matrix: {{x: {axis}}}\nrun: x", beside)) == [{"x": text} for text in expected.split()]


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ("{from: 3, to: 1}", "step: -1"),
        ("{from: 0.1, to: 0.5}", 'needs a "step"'),
        ("{from: 0, to: 8, factor: 2}", "never gets"),
        ("{from: 1, to: 9, step: 0}", "never get"),
        ("{form: 1, to: 3}", 'did you mean "from"'),
        ("{start: 1, stop: 3}", 'did you mean "from"|did you mean "to"'),
        ("{line: revs.txt}", 'did you mean "lines"'),
        ("{from: 1, to: 1e12}", "over the limit"),
        ("{from: 1, to: 1e9, factor: 1.0001}", "digits"),
        ("{distribution: uniform, min: 0, max: 1}", "a search, not a grid"),
        ("{values: [1, 2]}", "right after its name"),
        ("{lr: [1, 2]}", '"x.lr"'),
        ("{lines: rev.txt}", 'did you mean "revs.txt"'),
        ("{glob: none/*}", "nothing matches"),
        ("", "has no values"),
    ],
)
def test_an_axis_that_is_wrong(load, axis, message):
    with pytest.raises(UserError, match=rf"grid\.yaml:2: .*({message})"):
        load(f"matrix:\n  x: {axis}\nrun: x", {"revs.txt": "a"})


def test_a_union_fills_in_what_a_matrix_lacks_and_runs_a_shared_cell_once(load):
    grid = load("matrix:\n- {lr: [1, 2], bs: 8}\n- {lr: 1, bs: [8, 16]}\n- {optim.name: sgd}\nrun: x")
    assert [list(cell.values()) for cell in values(grid)] == [
        ["1", "8", ""],
        ["2", "8", ""],
        ["1", "16", ""],
        ["", "", "sgd"],
    ]
    assert "1 duplicate dropped" in grid.document.notes[0]
    assert grid.cells[0].id == load("matrix: {lr: 1, bs: 8}\nrun: x").cells[0].id


def test_cells_are_crossed_with_the_matrix(load):
    grid = load("cells: [{model: a, path: p}, {model: b}]\nmatrix: {seed: [1, 2]}\naffinity: model\nrun: x")
    assert values(grid)[1:3] == [{"model": "a", "path": "p", "seed": "2"}, {"model": "b", "path": "", "seed": "1"}]
    assert grid.spec.affinity == ("model", "path")


SAVED = {
    "plain.csv": CSV,
    "bom-crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "utf-16.txt": "model\tlr\r\ncafé, gpt\t1e-5\r\nb\t0.10\r\n".encode("utf-16"),
    "windows.csv": CSV.encode("cp1252"),
    "semicolons.csv": "sep=;\nmodel;lr\ncafé, gpt;1e-5\nb;0.10",
    "title.csv": "Runs for the paper,\nDecember 2026, draft\n,\n" + CSV + ",\n\n",
    "spaces.csv": ' model , lr \n "café, gpt" , 1e-5\nb ,0.10 \n',
    "wide-title.csv": "Experiment,v2\n" + CSV,
    "margins.csv": ',model,lr,\n,"café, gpt",1e-5,\n,b,0.10,\n',
    "rows.jsonl": '{"model": "café, gpt", "lr": 1e-5}\n\n{"lr": 0.10, "model": "b"}\n',
    "rows.json": '[{"model": "café, gpt", "lr": 1e-5},\n {"model": "b", "lr": 0.10}]',
}


@pytest.mark.parametrize("name", SAVED)
def test_rows_as_people_save_them(load, name):
    assert values(load(f"cells: {name}\n{RUN}", {name: SAVED[name]})) == ROWS


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ("Total,3", 'rows:4: "Total" begins a row that will run as a cell'),
        ("c,#DIV/0!\nd,#N/A", 'rows:4: "#DIV/0!" looks like a spreadsheet\'s error'),
        ('c,"12,000"\nd,"13,000"', 'rows:4: "12,000" arrives as written'),
    ],
)
def test_a_row_that_is_probably_a_mistake_is_pointed_out_once(load, row, note):
    [noted] = load(f"cells: rows\n{RUN}", {"rows": f"model,lr\na,1\nb,2\n{row}\n"}).document.notes
    assert note in noted


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.tsv", "model\tlr\na\t1,2\nb\t0,5", ["1,2", "0,5"]),
        ("a.txt", "model\tlr\na\t1,2\nb\t1,000", ["1,2", "1,000"]),
        ("a.txt", "model|lr\na|1,2\nb|3", ["1,2", "3"]),
        ("a.csv", "model;lr\na;1,2\nb;1,2,3", ["1,2", "1,2,3"]),
        ("a.csv", "p;lr\n0.5;1,2\n1;3", ["1,2", "3"]),
        ("a.tsv", "lr\nq,v\nk,o\nup,down", ["q,v", "k,o", "up,down"]),
        ("a.tsv", 'model\tlr\na\t"Yes" or "no"\nb\t"no"', ['"Yes" or "no"', '"no"']),
        ("a.tsv", 'model\tlr\na\t"say ""no"""\nb\t{"k": [1,2]}', ['say "no"', '{"k": [1,2]}']),
    ],
)
def test_commas_and_quotes_between_other_separators_are_read_as_written(load, name, text, expected):
    assert [cell["lr"] for cell in values(load(f"cells: {name}\nrun: x", {name: text}))] == expected


def test_a_comma_between_tabs_is_pointed_out_unless_its_column_holds_lists(load):
    def notes(other):
        return load(f"cells: a.tsv\n{RUN}", {"a.tsv": f"model\tlr\na\t0,5\nb\t{other}"}).document.notes

    assert '"0,5" arrives as written' in notes("1")[0] and notes("0,1,2") == []


def test_a_guess_at_the_encoding_is_said(load):
    assert 'If "café" is wrong' in load(f"matrix: {{model: café, lr: 1}}\n{RUN}".encode("cp1252")).document.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model;lr\na;0,5", r"rows:2: .*decimal comma"),
        ("model;lr\na;0.1\nb;0,5", r"rows:3: .*decimal comma"),
        ("model,lr\na,1\nb,2\na,1", r"rows:4: a duplicate of the cell on line 2"),
        ("model,lr\na,b,1\nc,2", r"rows:2: 3 values for 2 columns"),
        ("model,lr\na,1\nTotal: 1 run", r"rows:3: 1 value for 2 columns"),
        ("model,lr,n\na,1,2\nTotal,,2", r"rows:3: this looks like a row of totals"),
        ("model,lr\n,(per step)\na,1", r"rows:2: this looks like a row of units"),
        ("model,lr,lr\na,1,2", r'rows:1: two columns are called "lr"'),
        ("model,learning rate\na,1", r'rows:1: "learning rate" can.t name a column'),
        (",model,lr\n0,a,1", r"rows:2: column 1 has a value and no name"),
        ("model,lr\na,1\nmodel,lr\nb,2", r"rows:3: the header is here again"),
        ('model,lr\n"a,1\nb,2', r"rows:2: .*Close each quote"),
        ("gpt,fast\nbert,slow", r"grid.yaml:2: .*the columns of .cells. are gpt, fast"),
        ("model,lr\n", r"grid.yaml:1: rows has no rows"),
        ('{"model": "a", "lr": 1}\n{"model": "b", "lr": [1]}', r'rows:2: "lr" is a list'),
        ('{"model": "a", "model": "b"}', r'rows:1: "model" is given twice'),
        (b"model,lr\n" + "модель".encode("cp1251") + b",1\n", r"rows: its encoding does not look like UTF-8"),
        (b"PK\x03\x04", r"rows:1: this is a workbook"),
    ],
)
def test_rows_that_are_ambiguous_or_wrong_are_refused(load, text, message):
    with pytest.raises(UserError, match=message):
        load(f"cells: rows\n{RUN}", {"rows": text})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("matrix: {" + ", ".join(f"a{n}: {{from: 1, to: 2000}}" for n in range(500)) + "}", "over the limit"),
        (
            "matrix: {a: &a [x, x, x, x, x, x, x, x, x]"
            + "".join(f", {b}: &{b} [{f'*{a}, ' * 9}]" for a, b in itertools.pairwise("abcdefghij"))
            + "}",
            "fewer aliases",
        ),
        ("matrix: " + "[" * 5000 + "]" * 5000, "nested more than"),
        ("#" * 5_000_000, "larger than 4 MiB"),
    ],
    ids=["cells", "aliases", "nesting", "size"],
)
def test_past_a_limit_the_refusal_takes_little_memory(load, text, message):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with pytest.raises(UserError, match=message):
        load(f"{text}\nrun: x")
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200 * 2**10 * (
        2**10 if sys.platform == "darwin" else 1
    )


@seeded
@given(
    st.dictionaries(
        st.sampled_from(["a", "b.c", "d-e"]), st.lists(texts, min_size=1, max_size=3, unique=True), min_size=1
    )
)
def test_a_matrix_is_the_product_of_its_axes_with_every_value_unchanged(load, matrix):
    quoted = {
        axis: ["".join(f"\\U{ord(char):08x}" for char in text) for text in found] for axis, found in matrix.items()
    }
    lines = "".join(
        f"  {axis}: [{', '.join(f'{chr(34)}{text}{chr(34)}' for text in found)}]\n" for axis, found in quoted.items()
    )
    grid = load(f"matrix:\n{lines}run: x")
    assert [tuple(cell.values()) for cell in values(grid)] == list(itertools.product(*matrix.values()))
    assert len({cell.id for cell in grid.cells}) == math.prod(map(len, matrix.values()))


@pytest.mark.slow
@seeded
@given(
    st.lists(st.tuples(texts, texts).filter(lambda row: "".join(row).strip()), min_size=1, max_size=4, unique=True),
    st.sampled_from(",;\t"),
)
def test_quoted_rows_arrive_unchanged(load, rows, separator):
    rows = list(dict.fromkeys(tuple(text.replace("\r", "r") for text in row) for row in rows))
    table = io.StringIO()
    csv.writer(table, delimiter=separator, quoting=csv.QUOTE_ALL).writerows([("model", "lr"), *rows])
    lines = "\n".join(json.dumps({"model": model, "lr": lr}) for model, lr in rows)
    for text in (table.getvalue(), lines):
        assert [tuple(cell.values()) for cell in values(load(f"cells: rows\n{RUN}", {"rows": text}))] == rows


@seeded
@given(st.decimals(-50, 50, places=3), st.decimals(-5, 5, places=3).filter(bool), st.integers(0, 40))
def test_a_range_is_exact_and_does_not_change_when_it_grows(first, step, steps):
    short, long = (
        ranges.values({"from": first, "to": first + n * step, "step": step}, 100) for n in (steps, steps + 3)
    )
    assert list(map(Decimal, short)) == [first + n * step for n in range(steps + 1)] and long[: steps + 1] == short


@seeded
@given(texts)
def test_a_value_reaches_the_shell_unchanged(text):
    script = f'{exports({"x": text})}printf %s "$x"'.encode()
    assert subprocess.run(["sh"], input=script, capture_output=True).stdout == text.encode()
