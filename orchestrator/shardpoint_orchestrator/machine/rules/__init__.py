"""The machine's rules. Each module writes one part of the state, and calls the others to change theirs."""
