"""One event for each operation, under the name that the user knows it by."""

import threading
from dataclasses import dataclass

from gradharness.backends.torch.hooks.origins import current_phase, responsible_site
from gradharness.guards.recorder import listeners, record
from gradharness.names import GuardName


@dataclass
class Conversion:
    """A method that turns a tensor into a Python value. Whatever it copies is one read."""

    name: str
    reported: bool = False


class _Thread(threading.local):
    conversion: Conversion | None = None


thread = _Thread()


def report(check: GuardName, operation: str, *, note: bool = False) -> None:
    if not listeners():
        return
    if conversion := thread.conversion:
        if conversion.reported:
            return
        check, operation, conversion.reported = "host_read", conversion.name, True
    # `record` exempts a framework's own indexing only if it is left to find the line itself.
    site = None if check == "scalar_index" else responsible_site()
    record(check, operation, note=note, site=site, phase=current_phase())
