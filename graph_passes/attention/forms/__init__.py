"""Matches each spelling of attention."""
