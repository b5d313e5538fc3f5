import socket

import pytest

from shardpoint_workers.network.ports import ReservedPort


def test_workers_on_one_node_never_draw_the_same_port():
    ports = range(19_100, 19_108)
    reserved = [ReservedPort(ports) for _ in ports]
    assert sorted(port.number for port in reserved) == list(ports)
    with pytest.raises(OSError, match="every port from 19100 to 19107 is in use"):
        ReservedPort(ports)


def test_a_server_can_listen_on_a_reserved_port():
    port = ReservedPort()
    port.admit_server()
    with socket.create_server(("127.0.0.1", port.number)) as server, socket.create_connection(server.getsockname()):
        assert server.accept()[0].close() is None
