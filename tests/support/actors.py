"""Ray's actors as groups of threads in this process.

Each thread belongs to the actor of the thread that started it. A killed actor answers no call, and its training thread
stands still for good at its next step, sum or sleep. So none of its `finally` blocks runs, as after a real kill.
"""

import concurrent.futures
import contextlib
import os
import threading
import time
from types import SimpleNamespace
from unittest import mock

import ray

from tests.support.tensorflow import replacing


class Call(concurrent.futures.Future):
    def future(self):
        return self

    def end(self, result=None, error=None):
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # the actor was killed meanwhile
            self.set_exception(error) if error else self.set_result(result)
        return self


class Actor:
    def __init__(self, thing, node):
        self.thing, self.node, self.is_dead, self.lock, self._calls = thing, node, False, threading.RLock(), set()

    def __getattr__(self, name):
        return SimpleNamespace(remote=lambda *args: self._call(getattr(self.thing, name), args))

    def _call(self, method, args):
        def work():
            threading.current_thread().actor = self
            try:
                call.end(method(*args))
            except Exception as error:
                call.end(error=ray.exceptions.RayError(repr(error)))
            self._calls.discard(call)

        call = Call()
        self._calls.add(call)
        if self.is_dead:
            return call.end(error=ray.exceptions.RayActorError())
        threading.Thread(target=work, daemon=True).start()
        return call

    def kill(self):
        with self.lock:
            self.is_dead = True
        for call in list(self._calls):
            call.end(error=ray.exceptions.RayActorError())


def current():
    return getattr(threading.current_thread(), "actor", None)


def stand_still_if_dead():
    if threading.current_thread().name == "shardpoint-train" and current().is_dead:
        threading.Event().wait()


def after_a_look(stock):
    return lambda *args: (stand_still_if_dead(), stock(*args))[1]


def _get(calls, timeout=None):
    return [call.result(timeout) for call in calls] if isinstance(calls, list) else calls.result(timeout)


def _wait(calls, num_returns, timeout):
    return tuple(map(list, concurrent.futures.wait(calls, timeout)))


def _inheriting(stock):
    def start(thread):
        if current():
            thread.actor, thread.daemon = current(), True
        stock(thread)

    return start


def _killing_the_actor(stock):
    def kill(pid, number):
        if current() and pid == os.getpid():
            current().kill()
            stand_still_if_dead()
        stock(pid, number)

    return kill


@contextlib.contextmanager
def in_place_of_ray():
    context = SimpleNamespace(get_node_id=lambda: current().node)
    with (
        mock.patch.multiple(ray, get=_get, wait=_wait, put=lambda value: Call().end(value), kill=Actor.kill),
        mock.patch.object(ray, "get_runtime_context", lambda: context),
        mock.patch.object(ray.util, "get_node_ip_address", lambda: "127.0.0.1"),
        replacing(threading.Thread, "start", _inheriting),
        replacing(os, "kill", _killing_the_actor),
        replacing(time, "sleep", after_a_look),
    ):
        yield
