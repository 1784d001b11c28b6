"""What compiled kernels are built from: decorators, vector operations and hashes."""
