"""What the two Slicer modules share. It runs inside Slicer, and so imports neither torch nor numba."""
