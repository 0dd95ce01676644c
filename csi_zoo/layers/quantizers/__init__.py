"""Bottlenecks: the layers that convert a codeword to integer fields and back."""
