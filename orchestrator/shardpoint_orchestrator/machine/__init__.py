"""What the coordinator decides. It is pure: no Ray, no threads, no clock and no I/O."""
