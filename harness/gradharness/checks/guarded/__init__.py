"""The checks of where arrays went and what was done to them, which need no reference."""
