import socket
import types

import pytest

from shardpoint.errors import ConfigKeyError, TimedOutError
from shardpoint_workers.retries import kinds_named, reason_to_retry
from tests.support.tensorflow import tf


class Flaky(Exception):
    pass


MODULE = types.SimpleNamespace(Flaky=Flaky, tf=tf)


def test_names_are_those_of_the_training_module_or_are_imported():
    names = ["IOError", "Flaky", "tf.errors.UnavailableError", "socket.gaierror"]
    assert kinds_named(names, MODULE) == (OSError, Flaky, tf.errors.UnavailableError, socket.gaierror)
    for name in ("Flakey", "print", "socket.nothing", "no_such.Module"):
        with pytest.raises(ConfigKeyError, match=f"recovery.retry_on: {name} is no exception"):
            kinds_named([name], MODULE)


def test_subclasses_count_and_our_own_errors_do_not():
    kinds = ConnectionError, TimeoutError
    assert reason_to_retry(ConnectionResetError("gone\nfor good"), kinds) == "ConnectionResetError: gone"
    assert [reason_to_retry(error, kinds) for error in (OSError(), TimedOutError("follow"))] == [None, None]


@pytest.mark.parametrize("kind", [ConnectionResetError, Flaky, ValueError])
@pytest.mark.parametrize("way", ["generator", "py_function", "numpy_function"])
def test_an_exception_inside_a_pipeline_counts_as_what_it_was(kind, way):
    def read():
        try:
            raise TimeoutError("this one was handled")
        except TimeoutError:
            raise kind("the peer hung up") from None

    if way == "generator":
        data = tf.data.Dataset.from_generator(lambda: (read() for _ in "a"), output_signature=tf.TensorSpec([]))
    else:
        data = tf.data.Dataset.range(1).map(lambda _: getattr(tf, way)(read, [], tf.float32))
    with pytest.raises(tf.errors.OpError) as raised:
        list(data)
    reason = reason_to_retry(raised.value, (ConnectionError, TimeoutError, Flaky))
    assert reason is None if kind is ValueError else reason.endswith(f"{kind.__name__}: the peer hung up")
