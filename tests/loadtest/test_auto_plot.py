import math
from xml.etree import ElementTree

import msgspec
import pytest

from epp.common.errors import ConfigError
from loadtest import auto_plot
from loadtest.engine.model import Profile
from loadtest.report.model import Report, Run
from loadtest.report.scoring import Record
from loadtest.workloads.model import Workload
from loadtest.workloads.synthetic import BUILT_IN

ODD_NAME = "_$<b>^$.yaml"


def run(name, load, *ttfts_s):
    """Ten seconds, with a request for each time to first token. None is a request that got no token."""
    records = [Record(0, 0, 100, ttft_s, ttft_s or 1) for ttft_s in ttfts_s]
    return Run.of(name, "simulated", load, 1, Workload(users=[], scored_from_s=0, until_s=10), records, Profile())


REPORT = Report.of(
    BUILT_IN["agents"],
    "",
    [run("auto", 8, 0.5, 7), run("auto", 4, 0.5, 0.25), run(ODD_NAME, 4, 0.75), run(ODD_NAME, 8, None)],
)


def test_each_policy_is_a_line_against_load_and_an_unknown_tail_is_not_drawn_as_zero():
    goodput, tail = ([line.get_xydata().tolist() for line in axes.lines] for axes in auto_plot.draw(REPORT).axes)
    assert goodput == [[[4, 0.2], [8, 0.1]], [[4, 0.1], [8, 0]]]
    assert tail == [[[4, 0.5], [8, 7]], [[4, 0.75], [8, pytest.approx(math.nan, nan_ok=True)]]]


def test_the_file_names_each_policy_as_written_and_says_that_it_is_simulated(tmp_path):
    (tmp_path / "r.json").write_bytes(msgspec.json.encode(REPORT))
    auto_plot.main(tmp_path / "r.json", tmp_path / "r.svg")
    texts = set(ElementTree.parse(tmp_path / "r.svg").getroot().itertext())
    assert {"auto", ODD_NAME, "Goodput, requests/s (simulated)", "Load, users"} <= texts


def test_a_file_that_is_no_report_is_refused_by_name(tmp_path):
    (tmp_path / "r.json").write_text("{}")
    with pytest.raises(ConfigError, match=r"r\.json: not a report"):
        auto_plot.main(tmp_path / "r.json", tmp_path / "r.svg")
