"""What carries out the coordinator's decisions: Ray, the store and signals."""
