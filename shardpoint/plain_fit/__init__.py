"""What KerasCallback needs to make a plain `model.fit` go on where it was."""
