"""What the numeric checks take for the truth, and how closely they hold f to it."""
