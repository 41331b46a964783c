import socket
import subprocess
import sys

from loadtest.ports import free_port


def test_no_port_is_given_twice_here_in_another_process_or_by_the_kernel():
    ours = [free_port() for _ in range(150)]
    script = "from loadtest.ports import free_port; print(*(free_port() for _ in range(150)))"
    theirs = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    ports = {*ours, *theirs}
    assert len(ports) == 300
    with socket.create_server(("127.0.0.1", 0)) as by_the_kernel:
        assert by_the_kernel.getsockname()[1] > max(ports)


def test_a_port_in_use_is_passed_over():
    while (port := free_port()) % 100 == 99:
        pass
    with socket.create_server(("127.0.0.1", port + 1)):
        assert free_port() != port + 1
