"""The public functions, which the package's root exports."""
