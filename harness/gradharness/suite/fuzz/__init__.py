"""Fuzzing: many draws of a case, and the smallest one that fails as a case of its own."""
