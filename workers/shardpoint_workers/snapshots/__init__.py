"""Snapshots in shared memory, and the actors that keep them."""
