"""Tools for working on the project. They run from a clone, as `python -m scripts.NAME`, and are not installed."""
