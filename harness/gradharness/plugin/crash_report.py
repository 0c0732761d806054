"""In the controller: explaining a worker's crash from the stack dump that it left."""

import copy
import re
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradharness.core.results import Result
from gradharness.plugin.messages import Message
from gradharness.suite.items import as_caught

_READ_AND_DELETE = """
import os
path = channel.receive()
with open(path, errors="replace") as file:
    text = file.read()
os.unlink(path)
channel.send(text)
"""


def crash_result(placeholder: Message, node: Any) -> Result:
    """Return the result of an item whose worker crashed. `node` is xdist's handle on the worker."""
    result, case, info = placeholder.result, placeholder.case, placeholder.crash_info
    if info is None:  # The item had finished, and the worker ended itself.
        return result
    stack = _last_stack(info.stack_file, node)
    (found,) = result.findings
    if stack.startswith("Timeout"):
        cause = f"timed out after {info.timeout:g} s in native code, so its worker was ended"
        found = replace(found, message=cause)
    elif fatal := re.match(r"Fatal Python error: (.*)", stack):
        found = replace(found, message=f"{found.message} ({fatal[1]})")

    # faulthandler escapes what is not ASCII.
    escaped = info.case_file.encode("ascii", "backslashreplace").decode()
    if frame := re.search(rf'File "{re.escape(escaped)}", line (\d+)', stack):
        line, rows = int(frame[1]), dict(enumerate(case.text.split("\n"), case.line))
        found = replace(found, line=line, text=rows.get(line, "").strip() or None)

    result = replace(result, findings=[found])
    if info.expected_error is not None and re.search(info.expected_error, found.message):
        return as_caught(result, ["error"])
    return result


def _last_stack(file: str, node: Any) -> str:
    """Fetch and delete a worker's stack dump. Return "" if its machine cannot be reached."""
    spec = node.gateway.spec
    with suppress(Exception):  # execnet raises a different error for each kind of connection.
        if spec.popen and not spec.via:
            stack = Path(file).read_text(errors="replace")
            Path(file).unlink()
            return stack
        same_machine = copy.copy(spec)
        same_machine.id = None
        gateway = node.nodemanager.group.makegateway(same_machine)
        try:
            # A channel that closes after `gateway.exit()` crashes execnet's proxy.
            with closing(gateway.remote_exec(_READ_AND_DELETE)) as channel:
                channel.send(file)
                return str(channel.receive(timeout=30))
        finally:
            gateway.exit()
    return ""
