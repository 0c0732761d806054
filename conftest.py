# Loads the plugin in a checkout that is not installed; `pythonpath` in pyproject.toml finds it.
pytest_plugins = ["gradharness.plugin"]
