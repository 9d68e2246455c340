"""Checking, inspecting and timing models, and this machine."""
