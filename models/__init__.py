"""Fused models, written straight from a checkpoint."""
