"""The passes outside attention."""
