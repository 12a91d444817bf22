"""The Synthetic CT 4D module's logic, panel and self-test."""
