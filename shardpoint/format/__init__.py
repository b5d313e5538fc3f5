"""The bytes of a checkpoint: its index, manifest and records. No I/O and no TensorFlow."""
