"""A Ray dataset that needs no cluster. Each execution cuts its rows into other blocks, and its windows are small."""

import itertools
import random

import pyarrow as pa
import ray.data

from shardpoint.data.ray_data import windows
from shardpoint.protocol.worker import DataPlan
from shardpoint_workers.ray_data import execution


class Blocks(ray.data.Dataset):
    def __init__(self, columns, inputs=()):
        self.table, self.plan, self.executions = pa.table(columns), DataPlan(list(inputs), False, None), 0
        self._current_executor = None


def stand_in(monkeypatch):
    def blocks(dataset, passes):
        dataset.executions += 1
        cuts = [0, *sorted(chance.choices(range(len(dataset.table) + 1), k=4)), len(dataset.table)]
        return (dataset.table[start:stop] for start, stop in itertools.pairwise(cuts))

    chance = random.Random(0)
    monkeypatch.setattr(execution, "blocks", blocks)
    monkeypatch.setattr(execution, "plan_of", lambda dataset: dataset.plan)
    monkeypatch.setattr(windows, "_MOST_ROWS", 16)
