"""Writes matched layers as kvfuse's ops."""
