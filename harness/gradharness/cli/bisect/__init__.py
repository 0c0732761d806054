"""Find the release or commit at which a case starts or stops failing. Start at `search`."""
