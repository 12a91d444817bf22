"""Established tools that the product is checked and timed against, each run in a process of its own."""
