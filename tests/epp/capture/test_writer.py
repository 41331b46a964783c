import errno
import json
import shutil
from io import FileIO

import pytest

from epp.common.errors import ConfigError
from epp.config.capture import Buffer, Rotation
from epp.telemetry.capture import writer
from epp.telemetry.capture.reader import read_capture
from tests.support.processes import until

SAGEMAKER = {
    "captureData": {
        "endpointInput": {"observedContentType": "a/b", "mode": "INPUT", "data": "aGk=", "encoding": "BASE64"}
    },
    "eventMetadata": {"eventId": "1", "inferenceTime": "2026-01-01T00:00:00Z"},
    "eventVersion": "0",
}


@pytest.fixture
def open_writer(tmp_path):
    opened = []

    def open_writer(batch_size=1, interval_s=300, rotation=None, **options):
        destination = writer.Destination(tmp_path / "pod", Buffer(batch_size, interval_s), rotation or Rotation())
        opened.append(writer.Writer(destination, **options))
        return opened[-1]

    yield open_writer
    for each in opened:
        each.close(30)


def put(to, *numbers):
    for number in numbers:
        to.put(lambda number=number: {"n": number, "filler": "x" * 80}, 100)


def written(folder):
    return [json.loads(line)["n"] for path in sorted(folder.glob("pod/2*")) for line in path.read_text().splitlines()]


def test_a_full_batch_is_written_and_the_rest_on_closing(open_writer, tmp_path):
    put(batched := open_writer(batch_size=3), 1, 2, 3)
    until(lambda: batched.written == 3)
    put(batched, 4)
    assert written(tmp_path) == [1, 2, 3]
    batched.close(30)
    assert written(tmp_path) == [1, 2, 3, 4]


def test_part_of_a_batch_is_written_after_the_interval(open_writer, tmp_path):
    put(open_writer(batch_size=1000, interval_s=1), 1)
    until(lambda: written(tmp_path) == [1])


def test_rotation_keeps_the_newest_within_the_total_and_spares_other_files(open_writer, tmp_path):
    (tmp_path / "pod").mkdir()
    (tmp_path / "pod/0-mine.jsonl").write_text("x" * 9000)
    put(rotating := open_writer(rotation=Rotation(1000, 3000)), *range(200))
    rotating.close(30)
    kept = written(tmp_path)
    assert 10 < len(kept) <= 30
    assert kept == list(range(200))[-len(kept) :]
    assert (tmp_path / "pod/0-mine.jsonl").exists()


def test_it_goes_on_after_its_folder_is_taken_away(open_writer, tmp_path):
    put(moved := open_writer(), 1)
    until(lambda: moved.written)
    shutil.rmtree(tmp_path / "pod")
    put(moved, 2)
    until(lambda: written(tmp_path) == [2])


def test_a_full_disk_costs_whole_records_and_only_while_it_is_full(open_writer, tmp_path):
    class SmallDisk(FileIO):
        size = 150

        def write(self, data):
            if self.tell() >= self.size:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data[: self.size - self.tell()])

    put(filling := open_writer(create_file=lambda path: SmallDisk(path, "x")), 1)
    until(lambda: filling.written)
    put(filling, 2)
    until(lambda: filling.dropped["write_failed"] == 1)
    SmallDisk.size = 10_000
    put(filling, 3)
    filling.close(30)
    assert written(tmp_path) == [1, 3]


def test_the_reader_takes_sagemakers_own_lines_and_skips_a_last_one_that_was_cut(tmp_path):
    line = json.dumps(SAGEMAKER)
    (tmp_path / "a.jsonl").write_text(f"{line}\r\n\n{line}\n{line[:50]}")
    assert [(request.body, request.arrived_at_s) for request in read_capture(tmp_path)] == [(b"hi", 1767225600)] * 2


@pytest.mark.parametrize(("line_end", "encoding"), [("\r", "utf-8"), ("\r\n", "utf-8-sig")])
def test_a_capture_that_an_editor_saved_reads_the_same(tmp_path, line_end, encoding):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(SAGEMAKER)}\n" * 2, encoding, newline=line_end)
    assert [request.body for request in read_capture(tmp_path)] == [b"hi"] * 2


def test_a_last_line_that_was_cut_within_a_character_is_skipped(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(f'{json.dumps(SAGEMAKER)}\n{{"é'.encode()[:-1])
    assert len(read_capture(tmp_path)) == 1


@pytest.mark.parametrize(("content", "complaint"), [("{\n", r"a\.jsonl:1: not a record"), ("", "no whole request")])
def test_the_reader_names_what_is_wrong(tmp_path, content, complaint):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(ConfigError, match=complaint):
        read_capture(tmp_path / "a.jsonl")
