"""Devices, the native libraries, and opening a model with them."""
