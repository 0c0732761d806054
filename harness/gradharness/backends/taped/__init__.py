"""What the NumPy and CuPy backends share: the tape, and what counts as touching the device."""
