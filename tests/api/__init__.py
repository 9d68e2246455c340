"""The Python package, with a folder for each of its own."""
