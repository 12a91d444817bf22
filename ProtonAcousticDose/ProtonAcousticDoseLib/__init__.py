"""The Proton-Acoustic Dose module's logic, panel and self-test."""
