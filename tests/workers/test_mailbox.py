import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from shardpoint.protocol.messages import Decision, Hold, Means, NextBoundary, Ready, SyncAt
from shardpoint_workers.mailbox import Mailbox


def test_workers_at_different_steps_sync_at_one():
    """Each step is a barrier, as a collective is, and the coordinator calls sync points at random moments."""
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
        for turn in range(30):
            for mailbox in mailboxes:
                time.sleep(rng.random() / 500)
                mailbox.deliver(2 * turn + 1, Hold())
            boundaries = [
                one.step for mailbox in mailboxes for one in mailbox.collect()[1] if isinstance(one, NextBoundary)
            ]
            for mailbox in mailboxes:
                mailbox.deliver(2 * turn + 2, SyncAt(max(boundaries)))
            met.wait()
        assert results[0].result() == results[1].result() == results[2].result()


def test_messages_that_overtake_each_other_are_taken_in_their_order():
    mailbox = Mailbox()
    mailbox.deliver(2, Means({}))
    mailbox.deliver(1, Decision())
    assert [mailbox.ask(Ready()), mailbox.ask(Ready())] == [Decision(), Means({})]
