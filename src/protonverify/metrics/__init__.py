"""Comparison of doses and images."""
