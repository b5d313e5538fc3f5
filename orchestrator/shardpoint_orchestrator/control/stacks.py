"""What `shardpoint stacks` prints."""

from typing import Any

from shardpoint_orchestrator.control.heartbeats import Stacks

_LIBRARY_FRAMES = 4


def text(stacks: Stacks) -> str:
    lines = [stacks.verdict or "No worker is running at the moment"]
    for group in stacks.groups:
        lines += ["", f"Worker{'s' * (len(group.workers) > 1)} {', '.join(map(str, group.workers))}, innermost first:"]
        lines += ["  There is no answer. The process is stopped or starting, or its node is away"] * (not group.threads)
        for number, frames in enumerate(group.threads):
            lines += ["  In another thread:"] * bool(number)
            lines += [line for frame in frames if frame["is_own"] for line in _own(frame)]
            inner = [frame for frame in frames if not frame["is_own"]][:_LIBRARY_FRAMES]
            lines += [
                f"      inside {one['function']} at {one['file'].rpartition('-packages/')[2]}:{one['line']}"
                for one in inner
            ]
    return "\n".join(lines)


def _own(frame: dict[str, Any]) -> list[str]:
    return [
        f"    {frame['function']} at {frame['file']}:{frame['line']}",
        *[f"        {frame['source']}"] * bool(frame["source"]),
    ]
