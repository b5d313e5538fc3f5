"""Giving objects the values that a checkpoint holds for them in the run's own state, apart from the program's."""

from collections.abc import Mapping, Sequence

from shardpoint.adapters import keras_preprocessing, private
from shardpoint.adapters.keras_objects import Holder
from shardpoint.errors import MismatchError
from shardpoint.format.graph import OWN_STATE
from shardpoint.objects.copies import Copy, Held, Place, holder_of
from shardpoint.objects.walk import walk
from shardpoint.plan.rules import Rules
from shardpoint.restoring.restore import Restore


def stored_places(restore: Restore, within: Sequence[str]) -> set[Place]:
    """Gives what the checkpoint holds under a path of the run's own state."""
    nodes = restore.ledger.graph.nodes
    node = nodes[0]
    for name in (OWN_STATE, *within):
        if name not in node.children:
            return set()
        node = nodes[node.children[name]]
    groups = ((name, nodes[child].children) for name, child in node.children.items())
    return {(group, path) for group, children in groups for path, child in children.items() if nodes[child].values}


def restore_own(restore: Restore, within: Sequence[str], holder: Holder) -> Restore:
    """Restores what a holder has from under that path, and nothing else."""
    for name in reversed(within):
        holder = Holder({name: holder})
    root = {OWN_STATE: holder}
    part = Restore(root, walk(root), restore.reader, restore.rank, Rules(partial=True), (), restore.loader)
    part.load()
    part.cancelled = True
    return part


def put_back(restore: Restore, within: Sequence[str], held: Mapping[Place, Held], needed: str, layers: object) -> None:
    """Assigns the values that are stored under a path. Each of the group `needed` must find its variable.

    `layers` holds those whose constants follow from their variables.
    """
    stored = stored_places(restore, within)
    for _, path in sorted(place for place in stored - held.keys() if place[0] == needed):
        raise MismatchError(
            f"{restore.reader.files.url} has a value for {path} of this call of fit, which the program has not made. "
            "Build the model as it was, before the call"
        )
    copies = {place: Copy(one.resource, is_blank=True) for place, one in held.items() if place in stored}
    if not copies:
        return
    uid = restore_own(restore, within, holder_of(copies)).uid
    for place, copy in copies.items():
        copy.put_into(held[place].resource)
        private.mark_restored(held[place].thing, uid)
    for layer in walk(layers).objects:
        if keras_preprocessing.derives_constants(type(layer)):
            keras_preprocessing.derive_constants(layer)
