"""An actor that keeps the coordinator's node in use.

Ray does not count a driver as work, and ends a draining node at once if nothing else runs there. The coordinator would
then have no time to save.
"""


class Anchor:
    """Does nothing but exist."""
