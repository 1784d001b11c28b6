"""Images in memory: how they are described, measured and decoded."""
