"""One event for each operation, under the name that the user knows it by."""

import sys
import threading
from dataclasses import dataclass
from traceback import walk_stack

import torch

from gradharness.backends.torch.hooks.crossings import SILENT_ON_CUDA
from gradharness.backends.torch.hooks.origins import current_phase, origin_of, responsible
from gradharness.core.names import GuardName
from gradharness.hooking.recorder import listeners, record


@dataclass
class Conversion:
    """A method that turns a tensor into a Python value. Whatever it copies is one read."""

    name: str
    reported: bool = False


class _Thread(threading.local):
    conversion: Conversion | None = None
    last_in_formula: object = None


thread = _Thread()


def report_element(operation: str) -> None:
    # `record` exempts a framework's own indexing only if it is left to find the line itself.
    record("scalar_index", operation, phase=current_phase())


def report_crossing(check: GuardName, operation: str, *, note: bool) -> None:
    # What the compiler reads while it compiles is no part of the code that it is given.
    if not listeners() or torch._guards.CompileContext.try_get():
        return
    if conversion := thread.conversion:
        if conversion.reported:
            return
        check, operation, conversion.reported = "host_read", conversion.name, True
    site, formula = responsible()
    if formula is not None:
        if {formula.name(), origin_of(formula).formula} & SILENT_ON_CUDA:
            return
        note = note or formula.name().startswith("Linalg")
        # One run of a built-in formula is one operation, however often it looks.
        this = torch._C._current_graph_task_id(), formula._sequence_nr(), check, note
        if this == thread.last_in_formula:
            return
        thread.last_in_formula = this
        operation = f"{operation} in {formula.name()}"
    elif check == "host_read" and _called_from("torch.nn.modules.rnn"):
        operation, note = "seeding cuDNN's dropout", True
    record(check, operation, note=note, site=site, phase=current_phase())


def _called_from(module: str) -> bool:
    names = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    return next((name for name in names if not name.startswith("gradharness.")), None) == module
