import sys

import pytest

from epp.cli.main import main


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["epp", *map(str, arguments)])
    main()


def test_an_empty_value_does_not_make_its_flag_take_the_next_argument(monkeypatch, tmp_path):
    file = tmp_path / "keys.yaml"
    with pytest.raises(SystemExit):
        run(monkeypatch, "keys", "create", "--file", file, "--tenant", "", "web", "ops")
    assert not file.exists()


@pytest.mark.parametrize("start", [["serve"], ["", "serve"], [], [""]])
def test_serve_gets_its_flags_as_they_were_given(monkeypatch, start):
    given = []
    monkeypatch.setattr("epp.cli.serve.serve", given.extend)
    run(monkeypatch, *start, "--cert-path", "", "--pool-name=chat")
    assert given == ["--cert-path", "", "--pool-name=chat"]
