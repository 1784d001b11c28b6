"""What to do to each image, the plan drawn from that, and the back ends that run it."""
