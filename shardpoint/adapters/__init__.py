"""Every use of a private interface of TensorFlow or Keras."""
