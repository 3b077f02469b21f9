"""Finding, reading and placing weights. `loading.py` puts these together."""
