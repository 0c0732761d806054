"""Short generated programs, on each of which a gradient must live where its input does."""
