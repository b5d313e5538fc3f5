"""What workers and the coordinator tell each other. Nothing here imports TensorFlow."""
