import errno
import os
import shutil
from types import SimpleNamespace

import pytest

from shardpoint_workers.mailbox import Mailbox
from shardpoint_workers.memory import SharedMemory
from shardpoint_workers.messages import NoRoom


@pytest.mark.parametrize("lack", ["small", "full"])
def test_too_little_shared_memory_is_said_once_and_saves_go_on(monkeypatch, lack):
    def refuse(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    if lack == "small":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=2_000_000))
    else:
        monkeypatch.setattr(os, "posix_fallocate", refuse)
    mailbox = Mailbox()
    memory = SharedMemory(SimpleNamespace(keeper=None, neighbours=1, attempt=1, rank=0), mailbox)
    for buffer in memory.buffers:
        buffer.reserve(1_000_000)[:] = 1
        buffer.complete(None)
    (message,) = mailbox.collect()
    assert isinstance(message, NoRoom)
    assert "/dev/shm" in message.reason
