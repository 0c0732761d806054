"""The check `sync`: turning everything that made the host wait for the device into findings."""

from collections.abc import Iterator

from gradharness.backends.devices import DeviceControl
from gradharness.backends.protocol import Backend
from gradharness.core.findings import finding
from gradharness.core.results import Remark, Report
from gradharness.core.source_lines import Site
from gradharness.hooking.recorder import NON_BLOCKING, Recorder
from gradharness.run.allowances import tally


def judge_waits(backend: Backend, recorder: Recorder, fallback: Site | None) -> Iterator[Report]:
    """Yield a finding for each line that waited. A read waits even if its guard allows it."""
    if backend.device == "cpu":
        yield Remark("sync", "not_applicable", "everything is on the host")
        return
    if not isinstance(backend, DeviceControl):
        yield Remark("sync", "not_applicable", f"waits are not watched on {backend.name}")
        return
    copies = [event for event in recorder.events if event.check != "scalar_index"]
    blocking = [event for event in copies if not event.operation.endswith(NON_BLOCKING)]
    for event in tally([*blocking, *(recorder.waits or ())]):
        times = f", {event.count:,} times" if event.count > 1 else ""
        message = f"{event.operation} makes the host wait for the device{times}"
        site = Site(event.file, event.line) if event.file and event.line else fallback
        yield finding("sync", event.phase, message, site, count=event.count, related=event.related)
