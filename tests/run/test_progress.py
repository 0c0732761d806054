import numpy as np
import pytest

from gradharness import check
from gradharness.run import progress


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_check_shows_progress_only_on_a_terminal(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    check(np.sin, np.ones(2))
    shown = capsys.readouterr().err
    assert ("gradharness: gradient, " in shown, shown.endswith("\x1b[K")) == (is_terminal,) * 2
