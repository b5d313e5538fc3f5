"""Random streams that differ by replica."""

from shardpoint.adapters import private
from shardpoint.adapters.handles import assign, read_replica
from shardpoint.format.replicas import Role, fold
from shardpoint.format.values import Value
from shardpoint.objects.rank import Rank
from shardpoint.objects.tensors import to_tensor
from shardpoint.objects.walk import ObjectGraph


def fold_seeds(live: ObjectGraph, rank: Rank) -> None:
    """Gives each replica its own stream in every Keras seed that is new, or all would draw the same dropout mask."""
    for number, variable in live.variables().items():
        if variable.role is Role.SEED and variable.parts and private.restored_at(live.objects[number]) < 0:
            replicas = variable.parts[0].replicas
            for device, replica in enumerate(replicas):
                state = fold(private.host_view(read_replica(replica)), 0, rank.number * len(replicas) + device)
                assign((replica,), to_tensor(Value(variable.dtype, state)))
            private.mark_restored(live.objects[number], 0)  # older than any restore, and no longer new
