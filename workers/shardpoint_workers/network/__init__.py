"""The ports of the workers, who may reach them, and whether their peers can."""
