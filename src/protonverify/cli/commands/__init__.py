"""Each command reads its files, runs a workflow, writes what that gives, and returns what to print."""
