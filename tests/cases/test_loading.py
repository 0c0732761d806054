import codecs
import random
import subprocess
import sys
from pathlib import Path

import pytest

from gradharness.cases import limits
from gradharness.cases.errors import CaseError
from gradharness.cases.loading import load_bytes, load_file
from gradharness.cases.schema.case import Case
from gradharness.cases.writing import write_case
from gradharness.cases.yaml import documents

CLEAN = """\
title: Größe
backends: [numpy, torch]
dims: {n: 3, y: 2}
inputs:
  x: {shape: [n, y], dtype: float32, range: [0.001, 2]}
  w: {shape: [n, y], dtype: float32, range: [0.001, 2]}
tags: [one]
code: |
  def f(x, w):
      return x * w
"""
X = "{shape: [n, y], dtype: float32, range: [0.001, 2]}"

AS_PEOPLE_SAVE_IT = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "markers": f"%YAML 1.2\n---\n{CLEAN}...\n",
    "yaml 1.1": f"%YAML 1.1\n---\n{CLEAN}",
    "empty documents": f"---\n# nothing\n---\n{CLEAN}---\n",
    "anchor": CLEAN.replace(f"x: {X}", f"x: &a {X}").replace(f"w: {X}", "w: *a"),
    "anchor used twice": CLEAN.replace(X, f"&a {X}"),
    "merge": CLEAN.replace(f"x: {X}", f"x: &a {X}").replace(f"w: {X}", "w: {<<: *a}"),
    "spellings": CLEAN.replace("numpy, torch", "NumPy, pytorch").replace("float32", "Float32"),
    "qualified dtype": CLEAN.replace("float32", "torch.float32"),
    "list of one": CLEAN.replace("[one]", "one"),
    "list without brackets": CLEAN.replace("[numpy, torch]", "numpy, torch"),
    "tuples in braces": CLEAN.replace("[n, y]", "(n, y)").replace("[0.001, 2]", "(0.001, 2)"),
    "quoted tuple": CLEAN.replace("[n, y]", '"(n, y,)"'),
    "exponent": CLEAN.replace("0.001", "1e-3"),
    "quoted numbers": CLEAN.replace("n: 3", 'n: "3"').replace("0.001", '"0.001"'),
    "empty keys": CLEAN + "bugs:\nknown:\n",
}


@pytest.mark.parametrize("form", AS_PEOPLE_SAVE_IT)
def test_a_file_means_the_same_however_it_is_saved(case, form):
    assert write_case(case(AS_PEOPLE_SAVE_IT[form])) == write_case(case(CLEAN))


@pytest.mark.parametrize(
    ("written", "shape"),
    [("(3,)", [3]), ("()", []), ("3", [3]), ("(n, n, n, n)", ["n"] * 4), ("(n+1)*2", ["(n+1)*2"])],
)
def test_shapes(case, written, shape):
    assert case(CLEAN.replace("[n, y]", written)).inputs["x"].shape == shape


def test_defaults(case):
    loaded = case(
        "title: 1.10\ninputs: {x: {value: [1, 2]}}\ncode: f = abs", "моя папка/案例 1.yml"
    )
    assert (loaded.name, loaded.title, loaded.timeout) == ("案例 1", "1.10", 120)
    assert loaded.backends == ["numpy", "cupy", "torch", "jax"]
    assert loaded.inputs["x"].dtype == "float32"
    assert not loaded.fuzzes
    assert case(CLEAN).fuzzes
    assert not case(CLEAN + "fuzz: false").fuzzes
    assert case(CLEAN).dims["n"].sizes == range(1, 9)


BUG = "bugs: {b: {code: pass, %s}}"
FAULTS = [  # what is changed, into what, the line, the message
    ("title", "titel", 1, "titel: unknown key 'titel' (did you mean 'title'?)"),
    ("title: Größe", "", 2, "title: required"),
    ("w: {shape", "w: {shap", 6, "inputs.w.shap: unknown key 'shap' (did you mean 'shape'?)"),
    (f"w: {X}", "w: {cosnt: 1}", 6, "(did you mean 'const'?)"),
    (f"w: {X}", "w: [1, 2]", 6, "inputs.w: expected a mapping such as"),
    (f"w: {X}", "w: {dtype: bool}", 6, "expected one of the keys shape"),
    (f"w: {X}", "w: {value: [[1], [1, 2]]}", 6, "inputs.w.value: expected rows of equal length"),
    (f"w: {X}", "w: {value: [1.5], dtype: int32}", 6, "int32 cannot hold 1.5"),
    (f"w: {X}", "w: {value: [1e6], dtype: float16}", 6, "float16 cannot hold"),
    (f"w: {X}", "w: {value: 1, shape: [n]}", 6, "expected 1 axes"),
    (f"w: {X}", "w: {shape: [m]}", 6, "inputs.w.shape: unknown dim 'm'"),
    (f"w: {X}", "w: {shape: [n-4]}", 6, "expected sizes of 0 or more"),
    (f"w: {X}", "w: {shape: [n**2]}", 6, "expected a size"),
    (f"w: {X}", "w: {shape: ['exit(1)']}", 6, "expected a size"),
    (f"w: {X}", "w: {shape: [100000, 100000]}", 6, "at most 67,108,864 elements"),
    (f"w: {X}", "w: {shape: [n], range: [2, 1]}", 6, "inputs.w.range: no float32 lies in"),
    (f"w: {X}", "w: {shape: [n], range: [0, .inf]}", 6, "expected a finite number"),
    (f"w: {X}", "w: {shape: [n, y], domain: spd}", 6, "spd needs square matrices"),
    (f"w: {X}", "w: {struct: list, fields: {}}", 6, "a list has items, not fields"),
    (f"w: {X}", "w: {const: !!python/name:os.system ''}", 6, "is not supported"),
    (f"w: {X}", "w: &w {const: *w}", 6, "needs an anchor that ends earlier"),
    (f"w: {X}", "x: {const: 1}", 6, "inputs.x: repeated key, first on line 5"),
    ("float32", "int32", 4, "inputs: nothing to differentiate"),
    ("float32", "float", 5, "unknown dtype 'float'"),
    ("n: 3", "n: {default: 3, max: 2}", 3, "dims.n: expected min <= default <= max"),
    ("n: 3", "n: true", 3, "expected a number, got true"),
    ("torch]", "tensorflow]", 2, "backends[1]: unknown backend"),
    ("code: |", "code:\n torch: |", 2, "there is no code for numpy"),
    ("x * w", "x * * w", 10, "code: not valid Python"),
    ("      return", "  return", 10, "after function definition on line 9"),
    ("  w: ", "\tw: ", 6, "use spaces, not tabs"),
    ("tags: [one]", "tags:\xa0[one]", 8, "line 7 has a no-break space"),
    ("tags: [one]", BUG % "caught_by: error", 7, "bugs.b.caught_by: error needs `match`"),
    ("tags: [one]", BUG % "caught_by: error, match: '('", 7, "expected a regular expression"),
    ("tags: [one]", BUG % "caught_by: compiled", 7, "does not run this check"),
    ("tags: [one]", BUG % "caught_by: value, backends: jax", 7, "applies to none"),
    ("tags: [one]", "known: {check: value, reason: r, versions: 2.11}", 7, "expected versions"),
    ("tags: [one]", "expect: {grad: {z: 1}}", 7, "expect.grad.z: unknown array 'z'"),
    ("tags: [one]", "expect: {grad: {x: [1]}}", 7, "expected shape [3, 2], got [1]"),
    ("tags: [one]", "allow: {transfer: -1}", 7, "or the word any"),
    ("tags: [one]", "skip: {gradient: ''}", 7, "skip.gradient: expected some text"),
    ("tags: [one]", "checks: gradient", 7, "unknown opt-in check"),
    ("tags: [one]", "tolerance: {rtol: .inf}", 7, "expected a finite number"),
    ("tags: [one]", "overrides: {torch: {}, pytorch: {}}", 7, "mean the same"),
    ("tags: [one]", "fuzz: {dims: {n: {min: 9}}}", 7, "leaves no size to draw"),
    ("tags: [one]", "fuzz: 1e9", 7, "less than or equal to 1000000"),
    ("tags: [one]", "fuzz: {checks: batched}", 7, "not among the case's own"),
    ("title", "%YAML 1.2" + "\n" * 99 + "title", 100, "not valid YAML"),
    ("tags: [one]", "timeout: 0", 7, "greater than 0"),
    ("[one]", r'["\U00110000"]', 7, r"\U00110000 is out of range"),
    ("[one]", r'["\UFFFFFFFF"]', 7, r"\UFFFFFFFF is out of range"),
    ("title", "%YAML 1.3\ntitle", 1, "not valid YAML"),
    ("tags: [one]", "%YAML 1.3\ntags: a", 7, "%YAML 1.3 is out of range"),
    ("tags: [one]", r'"\ud800": 1', 7, "unknown key"),
    ("title", "```yaml\ntitle", 1, "remove Markdown's ``` lines"),
    ("tags: [one]", BUG % f"caught_by: error, match: 'a{{{10**20}}}'", 7, "a regular expression"),
]


@pytest.mark.parametrize(("old", "new", "line", "message"), FAULTS, ids=[f[3] for f in FAULTS])
def test_a_fault_is_named_with_its_line(load, tmp_path, old, new, line, message):
    (error,) = load(CLEAN.replace(old, new).encode())
    assert str(error).startswith(f"{tmp_path / 'case.yaml'}:{line}: ")
    assert message in str(error)


@pytest.mark.parametrize(
    ("written", "number", "readings"),
    [
        ("{shape: [1,024]}", "1,024", "1024 or 1.024"),
        ("{shape: [n,1,024]}", "1,024", "1024 or 1.024"),
        ("{shape: [n, 1,500]}", "1,500", "1500 or 1.500"),
        ("{shape: (1,024)}", "1,024", "1024 or 1.024"),
        ("{shape: '(n, 2,500)'}", "2,500", "2500 or 2.500"),
        ("{shape: [1.000]}", "1.000", "1000 or 1"),
        ("{size: 1,000,000}", "1,000,000", "1000000"),
        ("{shape: [n], range: [0,05]}", "0,05", "0.05"),
        ("{shape: [n], range: (0,5, 2)}", "0,5", "0.5"),
        ("{value: [1,5, 2,25]}", "1,5", "1.5"),
        ("{value: [1,5; 2,25]}", "1,5", "1.5"),
        ("{value: [[1, 2], [3, -1,5e-3]]}", "-1,5e-3", "-1.5e-3"),
        ("{value: [1,234.5, 2]}", "1,234.5", "1234.5"),
        ("{value: [1.234,5, 2]}", "1.234,5", "1234.5"),
        ("{value: [1,00,000, 2]}", "1,00,000", "100000"),
        ("{value: [1, 2,\n    3,5]}", "3,5", "3.5"),
        ("{const: {eps: 0,5}}", "0,5", "0.5"),
        ("\n    const: 0,5", "0,5", "0.5"),
        ("\n    value:\n      - 2,5", "2,5", "2.5"),
    ],
)
def test_a_separator_inside_a_number_is_refused(load, written, number, readings):
    (error,) = load(CLEAN.replace(f"w: {X}", f"w: {written}").encode())
    assert error.line == 6 + written.count("\n")
    assert f"'{number}' is ambiguous: write {readings}" in error.message


@pytest.mark.parametrize(
    ("written", "key", "value"),
    [
        ("{shape: [2,128]}", "shape", [2, 128]),
        ("{shape: (2,128)}", "shape", [2, 128]),
        ("\n    shape: 3,4", "shape", [3, 4]),
        ("{shape: [n,2, 3]}", "shape", ["n", 2, 3]),
        ("{shape: [3],range: [0,0.05]}", "range", [0, 0.05]),
        ("{value: [1,2,3]}", "value", [1, 2, 3]),
        ("{value: [1,0,-1,]}", "value", [1, 0, -1]),
        ("{value: [[1,2], [3,4]]}", "value", [[1, 2], [3, 4]]),
        ("{value: [1,2,3, 4,5,6]}", "value", [1, 2, 3, 4, 5, 6]),
        ("{value: [1.5,2.5, 1.000]}", "value", [1.5, 2.5, 1]),
        ("{const: '0,5'}", "const", "0,5"),
        ("{const: {a: 1,2: 3}}", "const", {"a": 1, "2": 3}),
        ("{const: [!!str 1, !!int '1', 2001-02-03]}", "const", ["1", 1, "2001-02-03"]),
    ],
)
def test_a_comma_between_numbers_needs_no_space(case, written, key, value):
    loaded = case(CLEAN.replace(f"w: {X}", f"w: {written}").replace("Größe", "1,024").encode())
    assert (getattr(loaded.inputs["w"], key), loaded.title) == (value, "1,024")


def test_another_encoding_is_not_guessed_at(load):
    (error,) = load(f"# a\n{CLEAN}".encode("cp1252"))
    assert (error.line, error.message) == (2, "not UTF-8 text: save it as UTF-8")


def test_a_broken_document_does_not_stop_the_others(load):
    first, broken, third, twin = load(f"name: a\n{CLEAN}---\ntitle: [\n---\n{CLEAN}---\n{CLEAN}")
    assert (first.name, broken.line, third.name) == ("a", 13, "case")
    assert (third.info().line, third.info().text) == (15, CLEAN)
    assert "'case' is taken by the case on line 15" in str(twin)


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (limits.FILE_BYTES + 1), "at most 4 MiB"),
        ("title: " + "[" * 5000, "nested more than 40 deep"),
        (LAUGHS, "more than 1,000,000 values"),
        (f"matrix: {{a: &a {list(range(100))}, b: *a, c: *a}}", "the limit is 5,000 cases"),
    ],
    ids=["size", "nesting", "aliases", "matrix"],
)
def test_limits(load, text, message):
    (error,) = load(text)
    assert message in str(error)


def test_no_damage_to_a_file_crashes_the_loader():
    rng = random.Random(0)
    whole = (Path(__file__).parent / "everything.yaml").read_text()
    scraps = [*"[]{}:,-&*!|>#\"'\n\t%?$", "", "null", "[]", "{}", "-1", "1e999", "true", "\n---\n"]
    kinds = set()
    for _ in range(150):
        words = whole.split(" ")
        at = rng.choice([i for i, word in enumerate(words) if word])
        words[at] = rng.choice(scraps) + words[at][len(words[at].rstrip(",]}\n")) :]
        kinds |= set(map(type, load_bytes(" ".join(words).encode(), Path("case.yaml"))))
    assert kinds == {Case, CaseError}


def test_what_is_written_loads_as_the_same_case(case):
    (original,) = load_file(Path(__file__).parent / "everything.yaml")
    again = case(write_case(original))
    for key in Case.model_fields.keys() - {"origin", "code", "bugs"}:
        assert getattr(again, key) == getattr(original, key)
    assert again.code["torch"].text == original.code["torch"].text
    assert again.bugs["loop"].code["default"].text == "pass\n"


def test_the_cache_spares_parsing_and_survives_damage(load, tmp_path, monkeypatch):
    cache, text = tmp_path / "cache", f"{CLEAN}---\ntitel: a"
    expected = list(map(repr, load(text)))
    assert list(map(repr, load(text, cache=cache))) == expected
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"0.001", b"0.002"))
    assert list(map(repr, load(text, cache=cache))) == expected
    assert list(map(repr, load(text, cache=entry))) == expected  # not even a folder
    assert load(CLEAN.replace("one", "two"), "other.yaml", cache=cache)[0].tags == ["two"]
    assert load(CLEAN, "other.yaml", cache=cache)[0].tags == ["one"]
    monkeypatch.delattr(documents, "read")
    assert list(map(repr, load(text, cache=cache))) == expected


def test_loading_imports_no_framework_and_runs_no_code(load, tmp_path):
    load(CLEAN + "  raise SystemExit(3)\n")
    script = (
        "import sys, pathlib; from gradharness.cases.loading import load_file;"
        "print(load_file(pathlib.Path('case.yaml'))[0].name,"
        "{'numpy', 'torch', 'jax', 'cupy'} & set(sys.modules))"
    )
    source = str(Path(documents.__file__).parents[3])
    command = [sys.executable, "-c", f"import sys; sys.path.append({source!r});{script}"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "case set()\n"
