"""A coordinator is killed, and the same command is given again."""

from dataclasses import replace

from shardpoint.protocol.messages import Moment
from shardpoint_orchestrator.machine import commands as c
from shardpoint_orchestrator.machine import events as e
from shardpoint_orchestrator.machine.state import Inheritance, initial
from tests.orchestrator.machine.world import Keeper


def kill_coordinator(world, orphans_last=True, another_writer=False):
    """`another_writer` has the run for a moment, after the new command has found the orphans and before its claim."""
    for worker in (*world.workers, *world.spared):
        worker.is_alive = False
    left = [one for one in world.holders.values() if one.parts and orphans_last and (world.is_next or one.number >= 0)]
    if not (world.is_next or world.has_claimed):
        left = []
    world.orphans = {-n: Keeper(-n, -n, one.node, dict(one.parts)) for n, one in enumerate(left, 1)}
    world.command, world.spared = world.command + 1, []
    world.workers, world.keepers, world.place, world.paused_until = [], {}, c.Place(), 0.0
    world.has_claimed, world.in_doubt, world.is_next = False, None, not another_writer
    if another_writer:
        world.era += 1
        world.head = world.head and world.head._replace(era=world.era)
    world.policy = replace(world.policy, has_checkpoints=bool(world.head), inheritance=_inheritance(world))
    world.state = initial(world.policy, world.now)
    world.post("cluster", e.Draining(world.draining), can_be_lost=False)
    for node in world.nodes:
        world.start_keeper(world.next_number(), node)


def _inheritance(world):
    if not world.orphans:
        return None
    orphans = tuple(e.Reservation(number, number, one.node, one.node, False) for number, one in world.orphans.items())
    attempt = max(part.snapshot.attempt for one in world.orphans.values() for part, _ in one.parts.values())
    return Inheritance(orphans, attempt, Moment((world.head.moment.step if world.head else 0) + 1))
