"""The neural networks, their training and their weights."""
