"""The functions that render the manual's generated blocks. Importing a module registers them."""

from generators import network, reference, rel20, scores, speed

__all__ = ["network", "reference", "rel20", "scores", "speed"]
