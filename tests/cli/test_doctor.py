import pytest

from gradharness.checks.runner import CHECKS
from gradharness.cli.main import main
from gradharness.core.results import Finding


@pytest.mark.parametrize(
    ("findings", "complaint"),
    [
        ([], "a wrong gradient was not found"),
        ([Finding("gradient", "backward", "wrong")], "a right gradient did not pass"),
    ],
)
def test_doctor_notices_a_gradient_check_that_always_says_the_same(
    capsys, monkeypatch, findings, complaint
):
    monkeypatch.setattr("gradharness.cli.commands.doctor.BACKENDS", ["numpy"])
    monkeypatch.setitem(CHECKS, "gradient", lambda trial: findings)
    assert main(["doctor"]) == 1
    assert complaint in capsys.readouterr().out
