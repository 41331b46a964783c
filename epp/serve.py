"""`epp serve`: the picker alone."""

import argparse
from pathlib import Path

import uvloop

from epp.config import Config
from epp.documents import read_document
from epp.options import Options
from epp.picker import Picker
from epp.watched_file import WatchedFile


def serve(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("epp serve")
    parser.add_argument("--config-file", type=Path, required=True)
    parser.add_argument("--grpc-port", type=int, default=9002)
    flags = parser.parse_args(arguments)
    config = WatchedFile(flags.config_file, lambda text: read_document(text, str(flags.config_file)).convert(Config))
    uvloop.run(Picker(Options(grpc_port=flags.grpc_port), config).run_as_process())
