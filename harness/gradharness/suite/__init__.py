"""Test items: the example, the fuzzing and the planted bugs of each case. No pytest here."""
