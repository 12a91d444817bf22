"""Proton dose calculation and planning."""
