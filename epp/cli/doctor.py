"""`epp doctor`."""

import asyncio
import sys
from contextlib import aclosing
from pathlib import Path

from epp.config.loading import Given, current, load_config
from epp.config.model import PoolConfig
from epp.kube.api import Api
from epp.kube.doctor.examination import Examination, Finding


def doctor(
    *,
    pool_name: str | None = None,
    namespace: str | None = None,
    service_account: str | None = None,
    config_file: Path | None = None,
) -> None:
    """Examine a cluster for what would stop routing. It changes nothing, and exits with 1 if it finds a problem.

    Parameters
    ----------
    pool_name
        The InferencePool. Default: every one in the namespace.
    namespace
        Default: $NAMESPACE, else the kubeconfig's.
    service_account
        The picker's. Default: that of the pods behind the pool's endpointPickerRef.
    config_file
        The picker's configuration, if it says where metrics are.
    """
    pools = current(load_config(config_file, Given(pool_name=pool_name))).pools if config_file else ()
    findings = asyncio.run(_examine(namespace, pool_name, service_account, pools))
    for finding in findings:
        print(f"{'PROBLEM' if finding.is_problem else 'NOT CHECKED'}: {finding.what}\n  Fix: {finding.fix}\n")
    problems = sum(finding.is_problem for finding in findings)
    print(f"Problems: {problems}. Not checked: {len(findings) - problems}.")
    if problems:
        sys.exit(1)


async def _examine(
    namespace: str | None, pool: str | None, account: str | None, configured: tuple[PoolConfig, ...]
) -> list[Finding]:
    async with aclosing(Api()) as api:
        return await Examination(api, namespace or api.default_namespace, account, configured).run(pool)
