"""`shardpoint.launch`: the caller's side, and the coordinator's process that it starts."""
