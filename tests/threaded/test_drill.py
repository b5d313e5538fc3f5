"""What a drill finds, with its runs in this process."""

import re

import pytest

from shardpoint_orchestrator.drill import runs
from shardpoint_orchestrator.embedded import coordinator


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("counter", r"After the kill, model/.* differs at step 6.*\n.*`count` in drilled is \d and should be 6"),
        ("unused counter", r"No tensor differs.*\n.*`count` in drilled"),
        ("random", r"After the kill, model/.*\n.*np.random"),
        ("time", r"Even before the kill, model/.* differs at step 3.*\n.*no seed fixes"),
    ],
)
def test_a_program_that_would_not_resume_is_told_why(project, monkeypatch, fault, finding):
    monkeypatch.setattr(runs, "run_file", lambda file, *_: coordinator._run(file, lambda *_: None))
    run = project("drilled", steps=10**6, workers={"count": 1}, params={"fault": fault})
    assert re.search(finding, run.run(command=["drill"], code=3))
