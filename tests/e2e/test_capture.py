"""Capture in a running picker whose disk misbehaves."""

import os
from contextlib import contextmanager

from epp.telemetry.capture.reader import read_capture
from tests.support.processes import until
from tests.support.stack import model_servers, pool_of, stack

# The kernel writes what fits and refuses the rest, as it does on a full disk.
SMALL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))"
HANGS_IN_MID_BATCH = """
import io, threading
from epp.telemetry.capture import writer

class Hanging(io.FileIO):
    def write(self, data):
        super().write(data[: data.index(b"\\n") + 100])
        threading.Event().wait()

writer.FileIO = Hanging
"""


@contextmanager
def capturing(tmp_path, disk="", batch_size=3):
    """`disk` runs in the picker's process before it starts."""
    (tmp_path / "sitecustomize.py").write_text(disk)
    env = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    payloads = {"enabled": True, "bufferConfig": {"batchSize": batch_size}}
    with model_servers() as servers, stack(pool_of(servers), env=env) as front:
        front.configure(pool_of(servers), dataCapture={"directory": str(tmp_path / "capture"), "modelPod": payloads})
        front.picker.until(lambda: "epp_capture_dropped_total{" in front.metrics())
        yield front


def send(front, count, padding=1000):
    for _ in range(count):
        assert front.chat(padding="x" * padding, stream=True).raise_for_status().text.endswith("[DONE]\n\n")


def dropped(front, reason):
    return front.metric("epp_capture_dropped_total", tier="pod", reason=reason)


def stop(front):
    front.picker.terminate()
    assert front.picker.wait(60) == 0


def test_a_full_disk_fails_no_request_and_every_record_is_written_whole_or_counted(tmp_path):
    with capturing(tmp_path, SMALL_DISK, batch_size=1) as front:
        send(front, 30)
        until(lambda: dropped(front, "write_failed"))
        until(lambda: len(read_capture(tmp_path / "capture")) + dropped(front, "write_failed") == 30)
        stop(front)
    assert all(path.read_bytes().endswith(b"}\n") for path in tmp_path.glob("capture/pod/*"))


def test_a_write_that_hangs_holds_up_neither_requests_nor_shutdown(tmp_path):
    with capturing(tmp_path, HANGS_IN_MID_BATCH) as front:
        send(front, 22, padding=2_000_000)
        assert dropped(front, "buffer_full") > 0
        stop(front)
        assert "captured records unwritten" in front.picker.output


def test_a_kill_in_mid_batch_leaves_a_readable_capture_and_a_clean_stop_loses_nothing(tmp_path):
    with capturing(tmp_path, HANGS_IN_MID_BATCH) as front:
        send(front, 3)
        until(lambda: any(path.stat().st_size for path in tmp_path.glob("capture/pod/*")))
        front.picker.kill()
    [torn] = tmp_path.glob("capture/pod/*")
    assert not torn.read_bytes().endswith(b"\n")
    with capturing(tmp_path, batch_size=1000) as front:
        send(front, 4)
        stop(front)
    assert len(read_capture(tmp_path / "capture")) == 1 + 4
