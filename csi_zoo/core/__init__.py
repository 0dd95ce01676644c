"""Definitions that every other package uses: the geometry, the codec protocols and file writing."""
