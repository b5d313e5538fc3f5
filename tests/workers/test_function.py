import pytest

from shardpoint.errors import ConfigKeyError
from shardpoint_workers.function import bind_params


def train(
    run, steps: int, name: str = "", flag: bool = True, rate=0.1, size=1, anything=None, limit: int | None = None
):
    pass


def test_params_arrive_as_the_function_declares_them():
    given = {"steps": 1e4, "name": 7, "flag": "no", "rate": "0.5", "size": 1.5, "anything": "100", "limit": "100"}
    assert repr(list(bind_params(train, given).values())) == "[10000, '7', False, 0.5, 1.5, '100', 100]"


@pytest.mark.parametrize(
    ("given", "message"),
    [({}, "needs steps"), ({"steps": "many"}, "steps: .*integer"), ({"step": 1}, "Did you mean steps")],
)
def test_params_that_do_not_fit(given, message):
    with pytest.raises(ConfigKeyError, match=message):
        bind_params(train, given)
