"""A case's `requires`: whether this machine meets it, and whether a name in it is misspelt."""

import functools
import pkgutil
import sys
from importlib.util import find_spec

from gradharness.cases.build.loaded_code import import_beside
from gradharness.cases.errors import Invalid
from gradharness.cases.schema.case import Case

_GPU = ("cuda", "gpu")


def unmet_requirement(case: Case, device: str) -> str | None:
    """Return the reason to skip the case, if any. Raise CaseError for a misspelt name."""
    reasons = []
    for name in case.requires:
        if name.casefold() in _GPU:
            reasons += [] if device == "cuda" else ["needs a real GPU"]
            continue
        import_beside(case)
        if not _importable(name):
            reasons.append(f"needs the package {name}, which is not installed")
            if meant := _likely_meant(name):
                raise case.origin.error(
                    Invalid(f"{reasons[-1]}; did you mean {meant}?", "requires")
                )
    return next(iter(reasons), None)


def _importable(name: str) -> bool:
    try:
        return name in sys.modules or find_spec(name) is not None
    except ImportError:
        return False


def _likely_meant(name: str) -> str | None:
    """Return the installed module that the first missing part of a dotted name is a typo of."""
    parent, dot, last = name.rpartition(".")
    if parent and not _importable(parent):
        return _likely_meant(parent)
    if parent:
        choices = _modules_in(*getattr(sys.modules.get(parent), "__path__", ()))
    else:
        choices = _modules_in(*sys.path).difference(sys.stdlib_module_names).union(_GPU)
    word = last.lower().replace("pytorch", "torch")
    meant = (choice for choice in sorted(choices - {last}) if _is_typo(word, choice.lower()))
    return next((parent + dot + choice for choice in meant), None)


@functools.cache
def _modules_in(*folders: str) -> frozenset[str]:
    return frozenset(module.name for module in pkgutil.iter_modules(folders))


def _is_typo(word: str, name: str) -> bool:
    """Return whether `word` is one slip of the finger from `name`.

    Real packages differ by two letters (cupy, numpy), by their first (rax, jax), by a suffix
    (torchx, torch), by a digit, or by any letter of a short name, so none of those counts.
    """
    start = max(i for i in range(len(word) + 1) if word[:i] == name[:i])
    typed, right = word[start:], name[start:]
    swapped = typed == right[1::-1] + right[2:]
    doubled = typed == word[start - 1 : start] + right
    one_letter = typed[1:] in (right, right[1:]) or typed == right[1:]
    inside_long_name = len(name) >= 5 and 0 < start < min(len(word), len(name))
    is_digit = typed[:1].isdigit() or right[:1].isdigit()
    return not is_digit and (swapped or doubled or (one_letter and inside_long_name))
