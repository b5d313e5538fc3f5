"""Making Ray Data give the same rows in the same order after a restart, and on a cluster of another size.

This has Ray Data's private names that a dataset's construction needs. They are replaced as `ray.data` is imported,
since a program may shuffle, split or materialize a dataset before a run sees it.
"""

import dataclasses
import functools
import itertools
import logging
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import ray
import wrapt

from shardpoint_workers.sources import is_own

# Ray Data cuts its input into at least twice as many blocks as it sees CPUs, and its shuffles depend on that cut.
_CPUS = 4


def when_imported(seed: int) -> None:
    wrapt.register_post_import_hook(functools.partial(_adjust, seed), "ray.data")


def _adjust(seed: int, data: Any) -> None:
    from ray.data._internal import util

    numbers = itertools.count()

    def next_seed() -> int:
        return hash((seed, next(numbers))) % (1 << 31)

    def seeded(stock: Callable[..., Any], seed: Any, **options: object) -> Any:
        if getattr(seed, "seed", seed) is None:
            seed = data.RandomSeedConfig(next_seed(), reseed_after_execution=True)
        return stock(seed, **options)

    def reading(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def read(*args: object, **options: Any) -> Any:
            shuffle = data.FileShuffleConfig() if options.get("shuffle") == "files" else options.get("shuffle")
            if isinstance(shuffle, data.FileShuffleConfig) and shuffle.seed is None:
                options["shuffle"] = dataclasses.replace(shuffle, seed=next_seed(), reseed_after_execution=True)
            return stock(*args, **options)

        return read

    assert callable(util._estimate_avail_cpus)
    util._estimate_avail_cpus = lambda group: _CPUS
    data.RandomSeedConfig.create_seed_config = functools.partial(seeded, data.RandomSeedConfig.create_seed_config)
    for name in [name for name in vars(data) if name.startswith("read_") and callable(getattr(data, name))]:
        setattr(data, name, reading(getattr(data, name)))
    context = data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":
            handler.setLevel(logging.ERROR)  # its own log files have the rest
    send_own_code_along()


def send_own_code_along() -> None:
    """Has the program's functions travel to Ray Data's tasks whole, as a script's do. Those could not import them."""
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if file and os.path.isabs(file) and is_own(file) and sys.modules.get(module.__name__) is module:
            ray.cloudpickle.register_pickle_by_value(module)
