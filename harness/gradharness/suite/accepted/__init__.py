"""The ratchet: old findings that fail nothing until they grow."""
