import json
import logging
import subprocess
import sys

from epp.common.logs import LINES_PER_WINDOW, MAX_WAITING_LINES, WINDOW_S, RepeatLimit, TextLines

SET_UP = """import asyncio, logging, uvloop
from epp.common.logs import set_up_logging
set_up_logging()
log = logging.getLogger('test')
"""


def lines_of(script):
    errors = subprocess.run([sys.executable, "-c", SET_UP + script], capture_output=True, text=True, check=True).stderr
    return [json.loads(line) for line in errors.splitlines()]


def record(message="again", line=1, at_s=0.0):
    return logging.makeLogRecord({"msg": message, "lineno": line, "created": at_s, "levelname": "INFO"})


def test_each_line_is_one_json_object_and_the_last_is_written_before_exit():
    (line,) = lines_of(r"log.warning('Pool %s', 'a\nb', extra={'endpoint': 'x'})")
    assert line.pop("time").endswith("+00:00")
    assert line == {"level": "warning", "logger": "test", "message": "Pool a\nb", "endpoint": "x"}


def test_an_exception_shows_where_it_came_from_but_not_what_it_quotes():
    lines = lines_of("""
prompt = 'SEC' + 'RET'
async def fail(text): int(text)
async def main():
    asyncio.create_task(fail(prompt))
    asyncio.get_running_loop().call_soon(int, prompt)
    await asyncio.sleep(0.01)
asyncio.run(main())
uvloop.run(main())
""")
    assert [line["trace"].splitlines()[-1] for line in lines] == ["ValueError"] * 4
    assert "in fail" in str(lines)
    assert "SECRET" not in str(lines)


def test_a_task_groups_failure_shows_the_task_that_failed():
    (line,) = lines_of("""
async def fail(): int('SEC' + 'RET')
async def main():
    async with asyncio.TaskGroup() as tasks: tasks.create_task(fail())
try: asyncio.run(main())
except Exception: log.exception('Failed')
""")
    assert "in fail" in line["trace"]
    assert line["trace"].endswith("ValueError")
    assert "SECRET" not in line["trace"]


def test_repeats_from_one_place_are_thinned_and_then_counted():
    limit = RepeatLimit()
    assert sum(limit.filter(record()) for _ in range(100)) == LINES_PER_WINDOW
    assert limit.filter(record(line=2))
    later = record(at_s=WINDOW_S)
    assert limit.filter(later)
    assert later.repeats_left_out == 100 - LINES_PER_WINDOW


def test_a_text_line_stays_one_line():
    assert TextLines().format(record("model a\nerror \x1b[2J")).endswith(r"model a\nerror \x1b[2J")


def test_a_pipe_that_nobody_reads_stops_neither_the_work_nor_the_exit():
    flood = "for n in range(5000): log.handle(logging.LogRecord('test', 30, 'f', n, 'x' * 1000, (), None))"
    with subprocess.Popen([sys.executable, "-c", SET_UP + flood], stderr=subprocess.PIPE) as process:
        try:
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_the_first_line_after_a_stall_says_how_many_were_lost():
    script = """
for n in range(5000): log.handle(logging.LogRecord('test', 30, 'f', n, 'x' * 1000, (), None))
print(flush=True)
input()
log.warning('Again')
"""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", SET_UP + script], **pipes) as process:
        process.stdout.readline()
        lines = [process.stderr.readline() for _ in range(MAX_WAITING_LINES // 2)]
        process.stdin.write(b"\n")
        process.stdin.flush()
        lines = [json.loads(line) for line in lines + process.stderr.readlines()]
    assert lines[-1]["message"] == "Again"
    assert lines[-1]["lines_lost"] > 0
    assert len(lines) + sum(line.get("lines_lost", 0) for line in lines) == 5001
