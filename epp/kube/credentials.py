"""Finds the API server and who we are to it, as kubectl does."""

import os
import ssl
from pathlib import Path
from typing import Any

import httpx2
import lightkube
import msgspec
import yaml
from lightkube.config import client_adapter

from epp.common.errors import ConfigError

# Each watch holds a connection, so the default limit of 100 would leave the later pools of a large fleet unlisted.
_CONNECTIONS = httpx2.Limits(max_connections=None, max_keepalive_connections=20)


def connect() -> tuple[httpx2.AsyncClient, str]:
    """A client and its namespace: as KUBECONFIG says, else this pod's service account, else ~/.kube/config."""
    try:
        config = _find().get()
        assert config
        config = config._replace(user=config.user or lightkube.config.models.User())
        options = client_adapter.ConnectionParams().httpx_params(config)
        # Python 3.13 turns this on, and then refuses the authorities of EKS clusters that kubectl accepts.
        options["verify"].verify_flags &= ~ssl.VERIFY_X509_STRICT
        return httpx2.AsyncClient(**options, limits=_CONNECTIONS), os.environ.get("NAMESPACE") or config.namespace
    except (lightkube.ConfigError, OSError, LookupError, TypeError, ValueError, yaml.YAMLError) as cause:
        problem = f"the kubeconfig lacks {cause}" if isinstance(cause, KeyError) else str(cause).rstrip(".")
        raise ConfigError(
            f"Cannot connect to Kubernetes: {problem}. Run in a pod, or point KUBECONFIG at a working kubeconfig."
        ) from None


def _find() -> lightkube.KubeConfig:
    files = [Path(name).expanduser() for name in os.environ.get("KUBECONFIG", "").split(os.pathsep) if name]
    if not files:
        return lightkube.KubeConfig.from_env()
    # Of several files, kubectl skips the missing ones, and takes each entry from the first that has it.
    merged, *others = map(_read, [file for file in files if file.exists()] or files)
    for other in others:
        merged.current_context = merged.current_context or other.current_context
        merged.clusters = other.clusters | merged.clusters
        merged.contexts = other.contexts | merged.contexts
        merged.users = other.users | merged.users
    return merged


def _read(file: Path) -> lightkube.KubeConfig:
    """Any of its lists may be absent or null."""
    written = msgspec.convert(yaml.safe_load(file.read_bytes()) or {}, dict[str, Any])
    lists = {key: written.get(key) or [] for key in ("clusters", "contexts", "users")}
    return lightkube.KubeConfig.from_dict(written | lists, file)
