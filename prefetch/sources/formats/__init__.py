"""A file for each way of storing records. None knows anything of threads or transforms."""
