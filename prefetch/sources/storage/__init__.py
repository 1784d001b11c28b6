"""Getting at the bytes of records, be their files local, compressed or remote."""
