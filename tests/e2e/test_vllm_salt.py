"""Real vLLM keeps tenants' caches apart on each API that generates. It runs only where timed vLLM is installed."""

import httpx
import pytest

from loadtest.engine.model import Profile
from loadtest.timed_vllm.install import Installation
from loadtest.timed_vllm.servers import timed_vllm
from tests.e2e.test_tenant_isolation import keys_file, post
from tests.support.observed import Page
from tests.support.stack import gateway

BODIES = {
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 2},
    "/v1/chat/completions/batch": lambda text: {"messages": [[{"role": "user", "content": text}]], "max_tokens": 2},
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 2},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 2},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 2},
}


@pytest.mark.timeout(700)
def test_a_prompt_is_cached_for_its_tenant_alone(tmp_path):
    installation = Installation.in_user_cache()
    if not installation.marker.exists():
        pytest.skip("needs: python -m loadtest.timed_vllm.install")
    file = keys_file(tmp_path / "keys.yaml", a={}, b={})
    with (
        timed_vllm(installation, [0], Profile(), "demo") as fleet,
        gateway({"name": "main", "endpoints": fleet.addresses}, apiKeysFile=file) as front,
    ):

        def hit_tokens():
            return Page(httpx.get(f"http://{fleet.addresses[0]}/metrics").text)("vllm:prefix_cache_hits_total")

        def hits(key, path, body):
            before = hit_tokens()
            response = post(front, key, {"model": "demo", **body}, path)
            assert response.status_code == 200, response.text
            return hit_tokens() > before

        found = {path: [hits(key, path, body(f"{path} the " * 300)) for key in "aba"] for path, body in BODIES.items()}
    assert found == {path: [False, False, True] for path in BODIES}
