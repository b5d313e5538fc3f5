"""Sources of examples, and positions in them."""
