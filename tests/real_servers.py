"""Checks `epp gateway` over two real model servers: each serves, and a second turn finds its first in the cache.

python -m tests.real_servers --llama-server PROGRAM --gguf FILE
python -m tests.real_servers --url http://127.0.0.1:8001 --url http://127.0.0.1:8002
"""

import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import cyclopts
import httpx
import openai

from loadtest.harness.ports import free_port
from tests.support.processes import running
from tests.support.stack import gateway

TOPICS = ("lighthouses", "glaciers", "bees", "violins")
# Long enough to fill several of an engine's cache blocks, and short enough for a CPU.
BACKGROUND = "Keep your answer short, use plain words, and say so when you are not sure of a fact. " * 8


class Conversation:
    def __init__(self, client, model, topic):
        self._client = client
        self._model = model
        # A unique opening, so that no cached token comes from another conversation or an earlier run.
        self._messages = [{"role": "system", "content": f"{uuid.uuid4().hex[:8]}. You know {topic}. {BACKGROUND}"}]
        self.topic = topic

    def ask(self, question):
        """Gives the endpoint that answered, and the share of the prompt that it had cached."""
        self._messages.append({"role": "user", "content": question})
        stream = self._client.chat.completions.create(
            model=self._model,
            messages=self._messages,
            max_tokens=8,
            stream=True,
            stream_options={"include_usage": True},
        )
        chunks = list(stream)
        endpoint = stream.response.headers["x-epp-endpoint"]
        text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        self._messages.append({"role": "assistant", "content": text})
        usage = chunks[-1].usage
        cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        line = f"{self.topic:12} {endpoint}  {cached} of {usage.prompt_tokens} prompt tokens cached  {text!r}\n"
        sys.stdout.write(line)  # In one piece, since threads share the output.
        return endpoint, (cached or 0) / usage.prompt_tokens


def start_llama(started, program, gguf):
    port = free_port()
    flags = ["--alias", gguf.stem, "--host", "127.0.0.1", "--port", port, "--metrics", "-t", 1, "-np", 4, "-c", 4096]
    process = started.enter_context(running([program, "-m", gguf, *flags], quiet=True))
    process.until(lambda: httpx.get(f"http://127.0.0.1:{port}/health").is_success, timeout_s=300)
    return f"http://127.0.0.1:{port}"


def main(*, llama_server: Path | None = None, gguf: Path | None = None, url: tuple[str, ...] = ()):
    """Give llama.cpp's server and a model for it, or the URLs of two servers of one model."""
    if len(url) != 2 and not (llama_server and gguf):
        sys.exit("Give --llama-server and --gguf, or --url twice.")
    with ExitStack() as started, ThreadPoolExecutor(len(TOPICS)) as threads:
        urls = url or [start_llama(started, llama_server, gguf) for _ in range(2)]
        front = started.enter_context(gateway({"name": "real", "endpoints": urls}, revealEndpoint=True))
        client = openai.OpenAI(base_url=f"{front.url}/v1", api_key="none", max_retries=0)
        model = client.models.list().data[0].id
        talks = [Conversation(client, model, topic) for topic in TOPICS]
        print(f"First turns with {model}, all at once:")
        first = list(threads.map(lambda talk: talk.ask(f"Name one fact about {talk.topic}.")[0], talks))
        print("Second turns:")
        second = [talk.ask("Name another.") for talk in reversed(talks)][::-1]
    if len(set(first)) < 2:
        sys.exit("FAILED: one server took every request.")
    if first != [endpoint for endpoint, _ in second]:
        sys.exit("FAILED: a second turn went to another server than its first.")
    if any(cached < 0.5 for _, cached in second):
        sys.exit("FAILED: a second turn was mostly not cached. vLLM says so only with --enable-prompt-tokens-details.")
    print("OK: both servers answered, and every second turn was mostly cached.")


if __name__ == "__main__":
    cyclopts.run(main)
