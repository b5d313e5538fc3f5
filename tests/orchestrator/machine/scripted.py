"""A world in which the test says what happens when."""

from shardpoint_orchestrator.machine.state import Training
from tests.orchestrator.machine.histories import Fault, Observer, inject, policy
from tests.orchestrator.machine.workers import Program
from tests.orchestrator.machine.world import World


class Scripted(World):
    def __init__(self, program=None, **settings):
        self.starts = []
        super().__init__(policy(**{"every": 600.0, **settings}), program or Program(1000), None, 0, Observer())

    def do_StartWorkers(self, command):
        self.starts.append((self.now, [one.node for one in command.reservations]))
        super().do_StartWorkers(command)

    def until(self, condition):
        while not condition():
            assert not self.exit, self.exit
            assert self.now < 2000
            self.advance()

    def trains(self, workers=None, attempt=1):
        self.until(
            lambda: self.attempt >= attempt and isinstance(self.state.phase, Training) and self.state.progress.last > 3
        )
        assert workers in (None, len(self.workers))

    def suffer(self, kind, target=0, seconds=1000.0):
        self.observer.kinds.add(kind)
        inject(self, Fault(0, kind, target, seconds))

    def ends(self):
        self.until(lambda: self.exit)
        return self.exit

    def told(self, kind):
        return [notice for notice in self.observer.notices if isinstance(notice, kind)]
