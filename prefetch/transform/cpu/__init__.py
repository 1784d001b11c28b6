"""The CPU back end: compiled kernels that write NumPy blobs."""
