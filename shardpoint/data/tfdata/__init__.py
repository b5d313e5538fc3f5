"""What a run changes in a tf.data pipeline, so that it repeats exactly: its random draws, its seeds and its caches."""
