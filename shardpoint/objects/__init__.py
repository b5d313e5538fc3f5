"""A program's live objects as named tensors."""
