"""The `gradharness` command."""
