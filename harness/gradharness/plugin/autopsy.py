"""In the controller: the result of an item whose worker died, from that worker's last stack."""

import copy
import re
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradharness.core.results import CaseInfo, Result
from gradharness.plugin.messages import Autopsy
from gradharness.suite.items import as_caught

_TAKE_FILE = """
import os
path = channel.receive()
with open(path, errors="replace") as file:
    text = file.read()
os.unlink(path)
channel.send(text)
"""


def post_mortem(provisional: Result, case: CaseInfo, autopsy: Autopsy, node: Any) -> Result:
    """`node` is xdist's handle on the dead worker."""
    stack = _last_stack(autopsy.stack_file, node)
    (found,) = provisional.findings
    if stack.startswith("Timeout"):
        cause = f"timed out after {autopsy.timeout:g} s in native code, so its worker was ended"
        found = replace(found, message=cause)
    elif fatal := re.match(r"Fatal Python error: (.*)", stack):
        found = replace(found, message=f"{found.message} ({fatal[1]})")

    # faulthandler escapes what is not ASCII.
    escaped = autopsy.case_file.encode("ascii", "backslashreplace").decode()
    if frame := re.search(rf'File "{re.escape(escaped)}", line (\d+)', stack):
        line, rows = int(frame[1]), dict(enumerate(case.text.split("\n"), case.line))
        found = replace(found, line=line, text=rows.get(line, "").strip() or None)

    result = replace(provisional, findings=[found])
    if autopsy.awaited is not None and re.search(autopsy.awaited, found.message):
        return as_caught(result, ["error"])
    return result


def _last_stack(file: str, node: Any) -> str:
    """Nothing, if the worker's machine is out of reach."""
    spec = node.gateway.spec
    with suppress(Exception):  # execnet has an error of its own for each way to connect.
        if spec.popen and not spec.via:
            stack = Path(file).read_text(errors="replace")
            Path(file).unlink()
            return stack
        again = copy.copy(spec)
        again.id = None
        gateway = node.nodemanager.group.makegateway(again)
        try:
            # Left open, it would say goodbye after `exit`, and that kills execnet's proxy.
            with closing(gateway.remote_exec(_TAKE_FILE)) as channel:
                channel.send(file)
                return str(channel.receive(timeout=30))
        finally:
            gateway.exit()
    return ""
