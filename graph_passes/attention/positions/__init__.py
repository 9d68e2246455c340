"""Matches rotary and learned positions."""
