"""How text files are decoded, and how a file is replaced while another process reads it."""

import os
import stat
import tempfile
from pathlib import Path

TEXT_ENCODING = "utf-8-sig"  # Of every text file that a user gives us: UTF-8, with or without a byte-order mark.


def replace_file(path: Path, content: bytes) -> None:
    """Readers see all of the old or all of the new, even after a power cut.

    The file keeps its owner, and only the owner can read it. So can its group, if that was singled out before.
    """
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        if path.exists():
            earlier = path.stat()
            is_for_group = earlier.st_mode & (stat.S_IRGRP | stat.S_IROTH) == stat.S_IRGRP
            os.chown(draft, earlier.st_uid, earlier.st_gid if is_for_group else -1)
            Path(draft).chmod(0o640 if is_for_group else 0o600)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
