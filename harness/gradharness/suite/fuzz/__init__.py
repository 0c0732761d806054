"""Fuzzing: check many draws of a case, and save the smallest failing one. Start at `search`."""
