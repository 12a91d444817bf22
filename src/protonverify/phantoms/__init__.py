"""Seeded synthetic patients and anatomical changes."""
