"""The simulated device where it cannot be `cuda`."""

from pathlib import Path

HERE = Path(__file__).parent


def test_the_device_works_with_no_compiler(project):
    project.env["CXX"] = "no-such-compiler"
    names = ("sim", "cuda", "autocasting", "operators", "canaries", "hooks")
    finished = project.python(
        *("-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", f"--rootdir={HERE.parents[2]}"),
        *(f"--grad-report={project.root / 'reports'}", "-k", "not each_patch and not no_site"),
        *(str(HERE / f"test_{name}.py") for name in names),
    )
    assert finished.code == 0, finished.output
    assert "is about `lazy`" not in finished.output
