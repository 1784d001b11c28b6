"""The CUDA back end: windows go up through pinned slots, and one CuPy kernel writes the blob."""
