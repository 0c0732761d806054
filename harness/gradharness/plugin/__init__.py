"""The pytest plugin."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("grad_cases", "folders of gradharness case files", type="paths")
    parser.addoption("--grad-device", default="auto")
