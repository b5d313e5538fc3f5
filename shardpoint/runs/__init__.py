"""A run in a store: the log, commits, retention and verified reads. No TensorFlow."""
