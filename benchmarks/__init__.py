"""Measurements, each beside its peer in the same run. Run them with `python -m`."""
