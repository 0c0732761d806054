"""`--grad-simulate-cuda`: a project's own CUDA tests, run on the simulated device."""

from collections.abc import Generator

import pytest

from gradharness.api.simulate import simulate_cuda
from gradharness.core.errors import Unavailable, Unsupported

_NAME = "gradharness-simulated-cuda"


def start(config: pytest.Config) -> None:
    try:
        simulated = simulate_cuda()
    except Unavailable as reason:
        raise pytest.UsageError(f"--grad-simulate-cuda: {reason}") from None
    if simulated and not config.pluginmanager.has_plugin(_NAME):
        config.pluginmanager.register(SimulatedCuda(), _NAME)


class SimulatedCuda:
    """Skips a test that needs what cannot be simulated, and says that no GPU was used."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and call.excinfo and (limit := _limit(call.excinfo.value)):
            file, line, _ = item.reportinfo()
            report.outcome, report.longrepr = "skipped", (str(file), (line or 0) + 1, limit)
        return report

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.write_line("gradharness: CUDA was simulated; no test ran on a GPU")


def _limit(error: BaseException) -> str | None:
    """Return the limit of the simulation that an exception comes from, if it does."""
    from gradharness.backends.torch.sim.limits import refuse_if_limit

    try:
        if isinstance(error, Exception):
            refuse_if_limit(error)
    except Unsupported as limit:
        return str(limit)
    if isinstance(error, Unsupported):
        return str(error)
    return _limit(error.__cause__) if error.__cause__ else None
