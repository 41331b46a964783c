"""`epp keys`: edits the file that `apiKeysFile` names. A running picker follows it."""

import fcntl
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import yaml
from cyclopts import App, Parameter

from epp.cli.parameters import Repeated
from epp.common.errors import ConfigError
from epp.common.files import replace_file
from epp.common.logs import printable
from epp.config.documents import read_file
from epp.dataplane.auth.keys import ApiKey, hash_of, implied_secret
from epp.dataplane.auth.keys_file import KeysFile, parse_keys_file
from routing.config.schema import to_plain

File = Annotated[Path, Parameter(help="The keys file.")]
DEFAULT_FILE = Path("keys.yaml")

app = App(name="keys")


@app.command
def create(
    name: str,
    *,
    file: File = DEFAULT_FILE,
    tenant: str | None = None,
    priority: int = 0,
    model: Repeated = (),
    cache: str | None = None,
    steer: Annotated[bool, Parameter(negative="")] = False,
) -> None:
    """Make a key and print it. Only its hash is kept, so it cannot be shown again.

    Parameters
    ----------
    name
        What to call the key, to revoke it later.
    tenant
        Whose quota and fair share its requests use. Default: the key's name.
    priority
        Higher is served first when requests wait. Below 0, requests are shed when the pool is full.
    model
        A model that the key may use. Repeat it for each. Default: all.
    cache
        Keys with the same one share cached prompts, and so can test guesses of each other's. Default: the tenant.
    steer
        Let the key set an engine's own fields and headers, such as priority, lora_path and kv_transfer_params.
    """
    if not all(text and text.isprintable() for text in (name, tenant, cache, *model) if text is not None):
        raise ConfigError("a key's name, tenant, cache and models must be printable text, and not empty.")
    secret = f"epp-{secrets.token_urlsafe(32)}"
    with _editing(file) as keys:
        if any(key.name == name for key in keys):
            raise ConfigError(f"{file} already has a key named {name!r}. Revoke it, or choose another name.")
        keys.append(ApiKey(name, hash_of(secret), tenant, priority, model or None, cache, steer))
    print(f"Added {name} to {file}. The key is shown only now:", file=sys.stderr)
    print(secret)


@app.command(name="list")
def list_keys(*, file: File = DEFAULT_FILE) -> None:
    """Show each key's name, tenant, priority and models, and its cache and right to steer if any key has those."""
    keys = _read(file).keys
    rows = [["NAME", "TENANT", "PRIORITY", "MODELS", "CACHE", "STEER"]]
    for key in keys:
        models = ", ".join(key.models or ["all"])
        steer = "yes" if key.steer else "no"
        rows.append([key.name, key.tenant or key.name, str(key.priority), models, key.cache_name, steer])
    if not any(key.cache or key.steer for key in keys):
        rows = [row[:-2] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))


@app.command
def revoke(name: Annotated[str, Parameter(help="As `epp keys list` shows it.")], *, file: File = DEFAULT_FILE) -> None:
    """Remove a key. Requests that it has already started run on."""
    with _editing(file) as keys:
        if all(key.name != name for key in keys):
            raise ConfigError(f"{file} has no key named {name!r}. See `epp keys list`.")
        keys[:] = [key for key in keys if key.name != name]
    print(f"Revoked {printable(name)}.")


def _read(file: Path) -> KeysFile:
    return parse_keys_file(str(file), read_file(file))


def _lasting_secret(file: KeysFile) -> str:
    """Keeps the salts in use, unless one tenant holds all of the keys and so could work out every later salt."""
    if file.salt_secret:
        return file.salt_secret
    tenants = {key.tenant or key.name for key in file.keys}
    return implied_secret(file.keys) if len(tenants) > 1 else secrets.token_hex(32)


@contextmanager
def _editing(file: Path) -> Iterator[list[ApiKey]]:
    file = file.resolve()
    try:
        with ExitStack() as held:
            # Unlocked, one of two concurrent edits would be lost. The lock is on the folder: the file is replaced.
            folder = os.open(file.parent, os.O_RDONLY)
            held.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
            before = _read(file) if file.exists() and file.stat().st_size else KeysFile(1)
            keys = list(before.keys)
            yield keys
            after = KeysFile(1, tuple(keys), _lasting_secret(before))
            was_public = bool(before.keys) and file.stat().st_mode & stat.S_IROTH
            replace_file(file, yaml.dump(to_plain(after), Dumper=yaml.CSafeDumper, sort_keys=False).encode())
    except OSError as cause:
        raise ConfigError(f"cannot write {file}: {cause.strerror}.") from None
    if was_public:
        print(
            f"epp: now only its owner can read {file}. A picker that runs as another user keeps the old keys "
            "until you give its group the file, with mode 640.",
            file=sys.stderr,
        )
