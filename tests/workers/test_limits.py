"""Snapshots must fit into the container's memory, and not only into /dev/shm."""

import pytest

from shardpoint_workers.snapshots import buffers, limits

MB = 1 << 20
MACHINE = {"proc/meminfo": "MemTotal:  8000000 kB\nMemAvailable:  7000000 kB\nShmem:  0 kB\n"}
# Each has 20 MB of room now: 90% of 100 MB, less 70 MB that are no cached files. 30 MB of those are shared.
LIMITED = {
    "cgroups 2, on the pod": {
        "proc/self/cgroup": "0::/pod/container\n",
        "sys/fs/cgroup/pod/container/memory.max": "max\n",
        "sys/fs/cgroup/pod/container/memory.current": "1\n",
        "sys/fs/cgroup/pod/container/memory.stat": "active_file 0\ninactive_file 0\nshmem 0\n",
        "sys/fs/cgroup/pod/memory.max": f"{100 * MB}\n",
        "sys/fs/cgroup/pod/memory.current": f"{95 * MB}\n",
        "sys/fs/cgroup/pod/memory.stat": f"active_file {5 * MB}\ninactive_file {20 * MB}\nshmem {30 * MB}\n",
    },
    "cgroups 1, seen from inside": {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{100 * MB}\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{75 * MB}\n",
        "sys/fs/cgroup/memory/memory.stat": f"total_active_file 0\ntotal_inactive_file {5 * MB}\ntotal_shmem {30 * MB}",
    },
    "a small machine": {
        "proc/self/cgroup": "0::/\n",
        "proc/meminfo": "MemTotal:  102400 kB\nMemAvailable:  30720 kB\nShmem:  30720 kB\n",
    },
}


@pytest.mark.parametrize("where", LIMITED)
def test_no_buffer_is_made_beyond_a_limit_on_memory(tmp_path, monkeypatch, where):
    for name, text in {**MACHINE, **LIMITED[where]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "ROOT", tmp_path)
    buffers.allocate(19 * MB, 49 * MB).close()
    for size, total in ((21 * MB, 0), (MB, 51 * MB)):
        with pytest.raises(OSError, match="73 MB are in use of the 105 MB"):
            buffers.allocate(size, total)


def test_this_machines_own_limits_are_read():
    limits.require_room(MB)
    with pytest.raises(OSError, match="are in use"):
        limits.require_room(1 << 50)
