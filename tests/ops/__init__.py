"""Holds every back end to one meaning: function bodies, the CPU library and the GPU provider."""
