"""Runs `python -m csi_zoo.cli`."""

from csi_zoo.cli import main

main()
