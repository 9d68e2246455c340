"""Defaults that the command line shows, and must not import a whole tool for."""

PROMPT_TOKENS = 19  # of `verify`
