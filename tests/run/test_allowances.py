import math

import numpy as np

from gradharness.core.results import Event, Remark
from gradharness.core.source_lines import Site
from gradharness.run.allowances import judge, read_allowances

READ = Event("host_read", "forward", "item()", "model.py", 3)
NOTE = Event("host_read", "forward", "eigh()", "model.py", 4, note=True)


def test_a_loop_is_one_finding_with_a_count():
    (found,) = judge([READ] * 10_000, "host_read", 9_999)
    assert (found.count, found.line) == (10_000, 3)
    assert "10,000 in all, 9,999 allowed" in found.message


def test_notes_and_other_guards_use_up_no_allowance():
    other = Event("transfer", "forward", "cpu()")
    assert [type(report) for report in judge([READ, NOTE, other], "host_read", 1)] == [Remark]


def test_an_event_with_no_line_is_put_at_the_fallback():
    (found,) = judge([Event("transfer", "backward", "a copy")], "transfer", 0, Site("f.py", 7))
    assert (found.file, found.line, found.phase) == ("f.py", 7, "backward")


def test_allowances_are_counts_or_any():
    allow = {"host_read": np.int64(2), "transfer": "any"}
    assert read_allowances(allow) == {"host_read": 2, "transfer": math.inf}
