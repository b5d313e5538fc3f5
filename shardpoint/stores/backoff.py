"""How long to wait before a request is sent again."""

import random
from collections.abc import Callable

import tenacity


def jittered(first: float, most: float = 3600.0) -> Callable[[tenacity.RetryCallState], float]:
    """Tenacity's own draws from Python's global stream, which would then differ between workers."""
    limit = tenacity.wait_exponential(multiplier=first, max=most)
    return lambda state: random.SystemRandom().uniform(0, limit(state))
