"""Finding the release or the commit at which a case flips."""
