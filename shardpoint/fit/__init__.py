"""`run.fit`: the epochs, the arguments and the step of Keras's `model.fit`, on all workers."""
