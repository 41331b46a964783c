import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from loadtest.harness.ports import free_port


def test_no_port_is_given_twice_here_or_in_another_process():
    with ThreadPoolExecutor(4) as threads:
        ours = list(threads.map(lambda _: free_port(), range(150)))
    script = "from loadtest.harness.ports import free_port; print(*(free_port() for _ in range(150)))"
    theirs = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert len({*ours, *theirs}) == 300


def test_a_port_in_use_is_passed_over():
    while (port := free_port()) % 100 == 99:
        pass
    with socket.create_server(("127.0.0.1", port + 1)):
        assert free_port() != port + 1
