"""Matches masks."""
