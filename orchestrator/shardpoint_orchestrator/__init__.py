"""The coordinator, the config, job submission and the command line. No TensorFlow."""
