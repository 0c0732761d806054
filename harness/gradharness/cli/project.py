"""The configuration of the project around the working directory."""

from pathlib import Path


def configured_folders() -> list[Path]:
    """The `grad_cases` of the project around the working directory, as pytest reads them."""
    import pytest

    from gradharness.plugin.options import case_folders

    folders: list[Path] = []

    class Reader:
        @pytest.hookimpl(tryfirst=True)
        def pytest_cmdline_main(self, config: pytest.Config) -> int:
            folders.extend(case_folders(config))
            return 0

    # A project's conftest.py and plugins may well import a framework. These keys may need them.
    needy = ("addopts", "required_plugins", "filterwarnings")
    alone = ["--noconftest", "--disable-plugin-autoload", *(f"-o{key}=" for key in needy)]
    with pytest.MonkeyPatch.context() as environment:
        for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
            environment.delenv(name, raising=False)
        if pytest.main([*alone, "-p", "gradharness.plugin"], plugins=[Reader()]):
            raise ValueError("pytest's configuration cannot be read: mend it, or give a path")
    return folders
