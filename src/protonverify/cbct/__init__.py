"""Cone-beam scans: simulation and reconstruction."""
