"""`epp drain` and `epp undrain`, against anything with an `admin_port`."""

import subprocess

from tests.support.processes import EPP


def command(verb, address, picker, *flags):
    return [*EPP, verb, address, "--admin-port", str(picker.admin_port), *flags]


def epp(verb, address, picker, *flags, status=0):
    ran = subprocess.run(command(verb, address, picker, *flags), capture_output=True, text=True, timeout=120)
    assert ran.returncode == status, ran.stderr
    return ran
