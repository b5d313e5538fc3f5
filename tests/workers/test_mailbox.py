import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from shardpoint.training.protocol import Topic
from shardpoint_workers.mailbox import Mailbox
from shardpoint_workers.messages import Gather


def test_workers_at_different_steps_meet_at_one():
    """Each step is a barrier, as a collective is, and the coordinator calls meetings at random moments."""
    mailboxes, collective, rng = [Mailbox() for _ in range(3)], threading.Barrier(3, timeout=60), random.Random(0)
    met = threading.Barrier(4, timeout=60)

    def work(mailbox):
        steps = []
        for step in range(1, 10**9):
            collective.wait()
            time.sleep(rng.random() / 2000)
            if mailbox.must_sync(step, wanted=False):
                steps.append(step)
                met.wait()
                if len(steps) == 30:
                    return steps
        return None

    with ThreadPoolExecutor(3) as pool:
        results = [pool.submit(work, mailbox) for mailbox in mailboxes]
        for _ in range(30):
            for mailbox in mailboxes:
                time.sleep(rng.random() / 500)
                mailbox.hold()
            boundaries = [
                message.payload for mailbox in mailboxes for message in mailbox.collect() if isinstance(message, Gather)
            ]
            for mailbox in mailboxes:
                mailbox.answer(Topic.HOLD, max(boundaries))
            met.wait()
        assert results[0].result() == results[1].result() == results[2].result()
