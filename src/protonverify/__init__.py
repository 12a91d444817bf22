"""Proton dose verification from proton-acoustic signals and 4D cone-beam CT. For research only."""

__version__ = "0.1.0"
