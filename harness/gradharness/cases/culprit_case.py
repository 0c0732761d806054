"""Write a case in which a hand-written rule fails by itself, on the arguments that it met."""

import ast
import hashlib
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from gradharness.backends.inspection import Part
from gradharness.cases.build.loaded_code import case_settings
from gradharness.cases.build.problem import build_problem
from gradharness.cases.errors import CaseError
from gradharness.cases.loading import load_bytes
from gradharness.cases.schema.case import Case
from gradharness.cases.writing import dump
from gradharness.checks.runner import run
from gradharness.core.cache_folder import cache_folder
from gradharness.core.leaves import Leaf
from gradharness.core.names import OPT_IN, CheckName, DType
from gradharness.run.observe import RunFailed
from gradharness.run.problem import Problem

_MOST_ELEMENTS = 1024  # A larger array is drawn from its range.


def write_culprit_case(part: Part, problem: Problem, check: CheckName) -> Path | None:
    """Return the file, or None if the rule cannot be imported or the case would not fail."""
    backend, folder = problem.subject.backend, cache_folder("culprits")
    owner = getattr(part.f, "__self__", part.f)
    if not folder or not _is_importable(owner) or not (call := _arguments(part, problem)):
        return None
    if any(leaf.dtype not in get_args(DType) for leaf in problem.leaves):
        return None
    name, names = owner.__name__, ", ".join(leaf.path for leaf in problem.leaves)
    callee = name if owner is part.f else f"{name}.{part.f.__name__}"
    code = f"from {owner.__module__} import {name}\n\n"
    code += f"def f({names}):\n    return {callee}({call})\n"
    document: dict[str, Any] = {"name": f"{name}_alone", "title": f"{part.name}, by itself"}
    document |= {"backends": [backend.name]} | ({"checks": [check]} if check in OPT_IN else {})
    inputs = {leaf.path: _spec(leaf) for leaf in problem.leaves}
    text = dump(document | {"fuzz": False, "inputs": inputs, "code": code}).encode()
    # Named by its content, so that no other case is ever overwritten.
    file = folder / f"{name}_{hashlib.blake2b(text, digest_size=4).hexdigest()}.yaml"
    with suppress(CaseError, RunFailed, OSError):
        if isinstance(case := load_bytes(text, file)[0], Case) and _fails(case, problem, check):
            file.write_bytes(text)
            return file
    return None


def _is_importable(owner: Any) -> bool:
    module, name = getattr(owner, "__module__", None), getattr(owner, "__name__", "")
    if (
        not module
        or module == "__main__"
        or getattr(sys.modules.get(module), name, None) is not owner
    ):
        return False
    return any(finder.find_spec(module.partition(".")[0], None) for finder in sys.meta_path)


def _arguments(part: Part, problem: Problem) -> str | None:
    """Return the call's arguments as code, if each is an array or a literal."""
    is_array, leaves = problem.subject.backend.is_array, iter(problem.leaves)
    keywords = [*[""] * len(part.args), *(f"{name}=" for name in part.kwargs)]
    written = []
    for keyword, value in zip(keywords, [*part.args, *part.kwargs.values()], strict=True):
        if not is_array(value) and not _is_literal(value):
            return None
        written.append(keyword + (next(leaves).path if is_array(value) else repr(value)))
    return ", ".join(written)


def _is_literal(value: object) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError):
        return False


def _spec(leaf: Leaf) -> dict[str, Any]:
    value, spec = leaf.value, dict[str, Any]()
    if 0 < value.size <= _MOST_ELEMENTS:
        spec["value"] = value
    else:
        spec["shape"] = list(value.shape)
        if value.size and value.dtype.kind in "fi" and value.min() < value.max():
            spec["range"] = [value.min(), value.max()]
    defaults = {"dtype": "float32", "device": "device", "layout": "contiguous", "grad": True}
    own = {"dtype": leaf.dtype, "device": leaf.place, "layout": leaf.layout, "grad": leaf.grad}
    return spec | {key: setting for key, setting in own.items() if setting != defaults[key]}


def _fails(case: Case, like: Problem, check: CheckName) -> bool:
    backend, seed, path = like.subject.backend, like.policy.seed, sys.path.copy()
    try:
        with case_settings(case, backend, seed):
            problem = build_problem(case, backend, seed=seed).without_culprit_search()
            return run(problem, {check}).checks.get(check) == "failed"
    finally:
        sys.path[:] = path  # Loading a case makes its folder importable.
