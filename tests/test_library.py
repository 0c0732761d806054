"""The bundled cases cover the standard, cite their sources, and agree with docs/findings.md."""

import inspect
import operator
import re
from pathlib import Path
from types import ModuleType

import array_api_compat.numpy
import pytest

from gradharness.backends import get_backend
from gradharness.cases.build.problem import build_problem
from gradharness.cases.discovery import case_files
from gradharness.cases.loading import load_file
from gradharness.cases.schema.case import Case
from gradharness.checks.runner import run
from gradharness.core.names import BACKENDS
from gradharness.run.observe import evaluate

ROOT = Path(__file__).parents[1]

WITHOUT_A_CASE = {
    "returns integers or booleans": """
        all any argmax argmin argsort count_nonzero equal greater greater_equal isfinite isin isinf
        isnan less less_equal linalg.matrix_rank nonzero not_equal searchsorted signbit
        __eq__ __ge__ __gt__ __index__ __le__ __lt__ __ne__""",
    "takes integers or booleans": """
        bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
        logical_and logical_not logical_or logical_xor
        __and__ __iand__ __ilshift__ __invert__ __ior__ __irshift__ __ixor__ __lshift__ __or__
        __rshift__ __xor__""",
    "depends on no array's values": """
        arange empty empty_like eye fft.fftfreq fft.rfftfreq full full_like linspace ones ones_like
        zeros zeros_like""",
    "returns no array": """
        __array_namespace_info__ broadcast_shapes can_cast finfo iinfo isdtype result_type""",
    "hands over memory, which no framework's gradients follow": "from_dlpack",
    "changes shape at a tie, and leaves the order of its result open": """
        unique_all unique_counts unique_inverse unique_values""",
}
BY_PREFIX = {"__getitem__": "index_", "__setitem__": "at_"}


def cases_in(folder):
    entries = [entry for path in case_files([ROOT / folder]) for entry in load_file(path)]
    assert entries
    assert [entry for entry in entries if not isinstance(entry, Case)] == []
    return entries


@pytest.fixture(scope="module")
def library():
    return cases_in("cases")


def in_folder(cases, name):
    return [case for case in cases if case.origin.path.parent.name == name]


@pytest.fixture(scope="module")
def ops(library):
    return [case for case in in_folder(library, "ops") if "smallest" not in case.tags]


def the_standard():
    import array_api_strict as strict

    assert strict.__array_api_version__ == array_api_compat.numpy.__array_api_version__
    functions = {
        prefix + name
        for prefix, module in {"": strict, "linalg.": strict.linalg, "fft.": strict.fft}.items()
        for name, function in inspect.getmembers(module, inspect.isfunction)
        # `linalg.__all__` leaves out the functions that are newest to the standard.
        if name in module.__all__ or (function.__module__ == module.__name__ and name[0] != "_")
        if "array_api_strict" not in name
    }
    members = vars(type(strict.asarray(0)))
    return functions | {name for name in members if inspect.isbuiltin(vars(operator).get(name))}


class Spy:
    """A namespace that notes which of its members are asked for."""

    def __init__(self, namespace, used, prefix=""):
        self._namespace, self._used, self._prefix = namespace, used, prefix

    def __getattr__(self, name):
        member = getattr(self._namespace, name)
        if isinstance(member, ModuleType):
            return Spy(member, self._used, f"{name}.")
        self._used.add(self._prefix + name)
        return member


def covered_by(case):
    """What the case is about, if its code does use that. A helper call covers nothing."""
    op, backend, used = case.variables.get("op"), get_backend("numpy", "cpu"), set()
    if case.name == f"operator_{op}":
        return {f"__{op}__"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "xp", Spy(backend.xp, used))
        problem = build_problem(case, backend, seed=0)
        evaluate(problem.subject, problem.leaves, 0)
    subscripts = {name for name, prefix in BY_PREFIX.items() if case.name.startswith(prefix)}
    return {name for name in used if name.rpartition(".")[2] == op} | subscripts


def test_each_function_of_the_standard_has_either_a_case_or_a_reason(ops):
    covered = set().union(*map(covered_by, ops))
    excused = {name for names in WITHOUT_A_CASE.values() for name in names.split()}
    assert the_standard() - covered == excused


def test_ops_are_fuzzed_on_every_backend_with_no_check_weakened(ops):
    for case in ops:
        assert case.fuzzes, case.name
        assert set(case.backends) == set(BACKENDS), case.name
        for rules in (case, *case.overrides.values()):
            assert not rules.skip, case.name
            assert rules.tolerance is None, case.name


def test_each_upstream_case_links_to_its_report(library):
    thread = re.compile(r"https://github\.com/[\w.-]+/[\w.-]+/(issues|pull)/\d+")
    upstream = in_folder(library, "upstream")
    assert upstream
    assert [case.name for case in upstream if not thread.fullmatch(case.source or "")] == []


def test_the_name_of_a_top_level_file_selects_that_file_alone(library):
    for path in (ROOT / "cases").glob("*.yaml"):
        for case in (case for case in library if case.origin.path != path):
            words = [case.name, case.origin.path.name, *case.tags, *case.bugs]
            assert path.stem not in " ".join(words).lower(), case.name


def test_a_gradient_that_jax_leaves_on_its_default_device_gets_a_note(library):
    case = next(case for case in library if case.name == "sum_off_default_device")
    result = run(build_problem(case, get_backend("jax", "sim"), seed=0))
    assert result.outcome == "passed"
    assert any(r.check == "device" and r.status == "note" for r in result.remarks)


def listed_findings():
    page = (ROOT / "docs" / "findings.md").read_text(encoding="utf-8")
    for heading, text in re.findall(r"^## (\w+)\n(.*?)(?=^## )", page, re.M | re.S):
        for name, version in re.findall(r": `(\w+)`, ([\d.]+)$", text, re.M):
            yield name, heading.lower(), version


def known_findings(cases):
    for case in cases:
        for entry in case.known:
            for version in re.findall(r"<=([\d.]+)", entry.versions or ""):
                yield from ((case.name, backend, version) for backend in entry.backend)


def test_the_listed_findings_are_known_and_include_all_of_the_hunt(library):
    hunt = in_folder(library, "hunt")
    assert all(case.known for case in hunt)
    assert set(known_findings(hunt)) <= set(listed_findings()) <= set(known_findings(library))
