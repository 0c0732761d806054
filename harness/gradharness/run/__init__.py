"""Running a function forward and backward on a backend, with or without the guards."""
