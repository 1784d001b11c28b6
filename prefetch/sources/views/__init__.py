"""Sources made of other sources. They copy no record, and keep random access."""
