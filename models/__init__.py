"""Fused models, written straight from a checkpoint.

A family reads the config and describes its layers. Those then read their tensors and add nodes.
"""
