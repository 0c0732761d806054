def pytest_addoption(pluginmanager):
    """Load the plugin in a checkout that is not installed; pyproject.toml's `pythonpath` finds it.

    Not `pytest_plugins`, which pytest refuses here when another project runs the bundled cases.
    """
    pluginmanager.import_plugin("gradharness.plugin")
