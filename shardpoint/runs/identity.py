"""A run's id, which stays the same over all its starts and moves with its folder."""

import hashlib
import uuid

from shardpoint.runs.log import record_path
from shardpoint.stores.backend import NoCreateError
from shardpoint.stores.store import Store

_SEED = "log/seed"


def run_id(store: Store) -> str:
    """It follows from the random token of the first record. A run with no record yet gets a random file instead."""
    path = next((path for path in (_SEED, record_path(1)) if store.exists(path)), None)
    if path is None:
        path, seed = _SEED, uuid.uuid4().hex.encode()
        try:
            store.create(path, seed)
        except NoCreateError:  # the claim will refuse such a store, unless fencing is off
            store.write(path, seed)
    return hashlib.sha256(store.read(path)).hexdigest()[:32]
