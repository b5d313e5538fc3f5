import functools

import pytest

from tests.support.threaded import ThreadedProject


@pytest.fixture
def project(tmp_path):
    return functools.partial(ThreadedProject, tmp_path)
