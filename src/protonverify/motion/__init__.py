"""Breathing motion and deformable registration."""
