"""Whole tasks, from input files to a result folder."""
