"""How text files are decoded, and how a file is replaced while another process reads it."""

import os
import tempfile
from pathlib import Path

TEXT_ENCODING = "utf-8-sig"  # Of every text file that a user gives us: UTF-8, with or without a byte-order mark.


def replace_file(path: Path, content: bytes) -> None:
    """Readers see all of the old or all of the new, even after a power cut.

    The file keeps its owner, and only the owner can read it.
    """
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        if path.exists():
            os.chown(draft, path.stat().st_uid, -1)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
