"""The `prefetch` command: arguments in, a tool called, its result printed."""
