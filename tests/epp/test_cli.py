import subprocess
import sys

import pytest

from epp.cli.main import main


def test_an_empty_value_does_not_make_its_flag_take_the_next_argument(tmp_path):
    file = tmp_path / "keys.yaml"
    with pytest.raises(SystemExit):
        main(["keys", "create", "--file", str(file), "--tenant", "", "web", "ops"])
    assert not file.exists()


@pytest.mark.parametrize("start", [["serve"], ["", "serve"], [], [""]])
def test_serve_gets_its_flags_as_they_were_given(start):
    # Had the empty value been dropped, --cert-path would lack one, and that would be the error.
    with pytest.raises(SystemExit, match="--endpoint-selector goes with neither --pool-name"):
        main([*start, "--cert-path", "", "--pool-name=chat", "--endpoint-selector=app=chat"])


@pytest.mark.parametrize("command", ["serve", "gateway", "demo"])
@pytest.mark.parametrize(
    ("flag", "complaint"),
    [("--admin-port=70000", "65535"), ("--transport=quic", "grpcio"), ("--shutdown-timeout=soon", "soon")],
)
def test_a_shared_flag_refuses_the_same_values_in_every_command(command, flag, complaint, capsys):
    with pytest.raises(SystemExit) as refusal:
        main([command, flag])
    assert complaint in f"{refusal.value} {capsys.readouterr().err}"


def test_serve_starts_without_the_libraries_that_only_some_pickers_use():
    script = "import sys, epp.cli.main, epp.cli.serve; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "epp.picker" in loaded
    optional = {"cryptography", "cyclopts", "grpc", "httpx", "httpx2", "lightkube", "prometheus_client", "valkey"}
    assert not {"psutil", "sqlite3"}.intersection(loaded)  # These are loaded on threads.
    assert not optional.intersection(loaded)
