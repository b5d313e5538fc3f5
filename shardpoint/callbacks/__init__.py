"""The state of Keras callbacks."""
