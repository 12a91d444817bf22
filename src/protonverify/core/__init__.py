"""Types and numerical tools that every other layer shares."""
