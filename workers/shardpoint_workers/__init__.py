"""The Ray actors: a keeper and a trainer for each worker."""
