"""Models for tests and benchmarks: real exports, seeded random ones, and how to compare them."""
