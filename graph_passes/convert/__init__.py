"""Conversions of a fused model: its precision, its cache type, and ending it with a draw."""
