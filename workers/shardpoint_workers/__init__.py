"""The Ray actors: a Worker that runs the training function, and a SnapshotKeeper that outlives it."""
