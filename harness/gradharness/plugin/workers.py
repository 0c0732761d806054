"""Running on pytest-xdist."""

from typing import Any

import pytest

from gradharness.suite.worker_resources import take_share

_RESTARTS = 1000  # xdist gives up after a few crashes, but each case may crash on each backend


class Workers:
    def __init__(self, config: pytest.Config) -> None:
        if worker := getattr(config, "workerinput", None):
            number = "".join(filter(str.isdecimal, worker["workerid"]))
            take_share(int(number or 0), worker["workercount"])
        elif config.option.maxworkerrestart is None:
            config.option.maxworkerrestart = str(_RESTARTS)

    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        from gradharness.plugin.scheduling import BackendScheduling

        return BackendScheduling(config, log) if config.getvalue("dist") == "load" else None
