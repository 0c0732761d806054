"""Workers on another machine, here a server with its own copy of the project."""

import re
import shutil
from types import SimpleNamespace

import execnet
import pytest

from gradharness.plugin import crash_report
from tests.project import Project, case


@pytest.fixture
def remote(tmp_path):
    """The server's project, and pytest's options for one worker in it."""
    far = Project(tmp_path / "far")
    far.root.mkdir()
    # On Linux, the controller finds nothing at the paths of the worker's temporary files.
    far.env["TMPDIR"] = "/proc/self/cwd"
    with far.start("-u", "-m", "execnet.script.socketserver", "127.0.0.1:0") as server:
        try:
            port = re.search(r"(\d+)\)", server.stdout.readline())[1]
            proxy = f"--px=id=far//socket=127.0.0.1:{port}"
            yield far, ["-d", proxy, f"--tx=popen//via=far//chdir={far.root}"]
        finally:
            server.kill()


def test_all_that_a_remote_worker_finds_reaches_the_controller(project, remote):
    far, options = remote
    far.add(case("aborts", "import os; os.abort()", keys="fuzz: false"))
    far.add(case("big", "return x * 2 if x.shape[0] < 5 else x * x[0]"), file="cases/b.yaml")
    far.add("title: [", file="cases/c.yaml")
    shutil.copy(far.root / "pytest.ini", project.root)
    (project.root / "cases").mkdir()

    finished = project.gradharness("run", *options)
    assert finished.code == 1, finished.output
    assert finished.outcomes == {
        "aborts[numpy]": "failed",
        "big[numpy]": "passed",
        "big[numpy-fuzz]": "failed",
    }
    assert finished.run["complete"]
    assert finished.run["problems"][0].startswith("cases/c.yaml:1:")

    (crash,) = finished.results["aborts[numpy]"]["findings"]
    assert crash["message"] == "the worker process died (Aborted)"
    assert (crash["file"], crash["line"]) == ("cases/a.yaml", 8)
    assert crash["text"] == "import os; os.abort()"

    fuzzed = finished.results["big[numpy-fuzz]"]
    assert [(found["file"], found["line"]) for found in fuzzed["findings"]] == [("cases/b.yaml", 8)]
    assert (project.root / fuzzed["fuzz"]["shrunk_file"]).read_text() == fuzzed["fuzz"][
        "shrunk_case"
    ]
    assert "About big" in (finished.report / "index.html").read_text()
    assert not list(far.root.rglob("reports")) + list(far.root.rglob("gradharness-stack-*"))


def test_nothing_is_sent_to_the_helper_that_fetched_a_stack_once_it_has_gone(monkeypatch, tmp_path):
    """execnet's proxy dies of that, and all of its workers with it."""
    (tmp_path / "stack").write_text("the stack")
    # It ends late, as on a busy machine.
    monkeypatch.setattr(
        crash_report,
        "_READ_AND_DELETE",
        f"{crash_report._READ_AND_DELETE}import time; time.sleep(1)",
    )
    group, sent = execnet.Group(), []

    def makegateway(_):
        gateway = group.makegateway("popen")
        send = gateway._send
        gateway._send = lambda code, *rest: (sent.append(code), send(code, *rest))
        return gateway

    node = SimpleNamespace(
        gateway=SimpleNamespace(spec=execnet.XSpec("popen//via=far")),
        nodemanager=SimpleNamespace(group=SimpleNamespace(makegateway=makegateway)),
    )
    assert crash_report._last_stack(str(tmp_path / "stack"), node) == "the stack"
    group.terminate(timeout=10)
    assert sent[-1] == execnet.gateway_base.Message.GATEWAY_TERMINATE
