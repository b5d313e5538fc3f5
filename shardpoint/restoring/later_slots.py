"""Where the slots that an optimizer has yet to make will live, so that a restore holds no more of them than that."""

from shardpoint.adapters import keras_optimizers, private
from shardpoint.format.dtypes import Shape
from shardpoint.format.graph import VARIABLE_VALUE, Graph
from shardpoint.format.manifest import Catalog
from shardpoint.format.placement import REPLICATED, Placement, Sharded
from shardpoint.objects.resources import slots_placement
from shardpoint.restoring.ledger import MatchResult


def expected_placements(graph: Graph, catalog: Catalog, matched: MatchResult, workers: int) -> dict[str, Placement]:
    """Gives placements by stored key. A slot is known by its shape, which is that of its weight."""
    variables, tensors = matched.live.variables(), catalog.index.tensors
    partners = dict(reversed(matched.match.pairs))
    was_sharded = set(catalog.manifest.sharded if catalog.manifest else ())
    expected: dict[str, Placement] = {}
    for optimizer, node in partners.items():
        of_weights: dict[Shape, Placement] = {}
        for owner in graph.owners(optimizer).values():
            key, weight = graph.nodes[owner].values.get(VARIABLE_VALUE), variables.get(partners.get(owner, -1))
            if weight and isinstance(weight.placement, Sharded):
                of_weights[weight.shape] = weight.placement
            elif weight is None and key in was_sharded:
                of_weights[tensors[key].shape] = Sharded(tensors[key].shape, 0, workers)
        is_sharded = keras_optimizers.is_sharded(private.unwrapped(matched.live.objects[node]))
        for slot in graph.below([optimizer]) if graph.owners(optimizer) else ():
            if (key := graph.nodes[slot].values.get(VARIABLE_VALUE)) in tensors and (shape := tensors[key].shape):
                found = of_weights.get(shape, slots_placement(shape, workers) if is_sharded else REPLICATED)
                if not isinstance(expected.get(key), Sharded):  # a wrapper has its inner optimizer's slots below it too
                    expected[key] = found
    return expected
