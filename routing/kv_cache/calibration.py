"""Corrects the picker's picture of the caches from the token counts that engines report."""

from msgspec import Struct

from routing.model.prompt import LARGE_BLOCK_BYTES, could_be_same_text

FIRST_GUESS_BYTES_PER_TOKEN = 4.0
FIRST_GUESS_TOKENS = 20_000  # How much evidence that guess counts for.
FIRST_GUESS_REPLY_TOKENS = 300.0
MEMORY_TOKENS = 500_000  # Evidence fades over about this many tokens.
MEMORY_REPLIES = 100
MIN_PROMPT_BYTES = 2048  # In shorter prompts the chat template outweighs the text.
TOLERANCE = 0.15  # Of a prompt. Text varies this much in bytes per token.
# A vLLM that reports only blocks overstates a hybrid model's cache by its number of layer groups, often 4 to 10.
MIN_CAPACITY_SCALE = 1 / 16
MAX_CAPACITY_SCALE = 16.0


class Counted(Struct, frozen=True, gc=False):
    """Some prompts, as the picker saw them and as the engine counted them."""

    prompts: int
    size_bytes: int
    expected_hit_bytes: int
    tokens: float
    hit_tokens: float | None
    # The same, with what lower tiers added.
    expected_reach_bytes: int = 0
    reach_tokens: float | None = None


class Surprise(Struct, frozen=True, gc=False):
    """Bytes that hit beyond what was expected, or 0 if noise could explain it."""

    gpu_bytes: float = 0
    all_tiers_bytes: float = 0


_NO_SURPRISE = Surprise()


class Calibration:
    def __init__(self) -> None:
        self.bytes_per_token = FIRST_GUESS_BYTES_PER_TOKEN
        self.reply_tokens = FIRST_GUESS_REPLY_TOKENS
        self._tokens = float(FIRST_GUESS_TOKENS)
        self._bytes = self._tokens * self.bytes_per_token

    def replied(self, output_tokens: int) -> None:
        plausible_tokens = min(output_tokens, 10 * self.reply_tokens + 100)  # One outlier must not set the mean.
        self.reply_tokens += (plausible_tokens - self.reply_tokens) / MEMORY_REPLIES

    def compare(self, counted: Counted) -> Surprise:
        """Also learns bytes per token."""
        size_bytes = counted.size_bytes
        if size_bytes < MIN_PROMPT_BYTES * counted.prompts or not could_be_same_text(size_bytes, counted.tokens):
            return _NO_SURPRISE
        tolerance_bytes = TOLERANCE * size_bytes
        sizes_agree = abs(counted.tokens * self.bytes_per_token - size_bytes) < tolerance_bytes
        kept = MEMORY_TOKENS / (MEMORY_TOKENS + size_bytes / self.bytes_per_token)
        self._tokens = self._tokens * kept + counted.tokens
        self._bytes = self._bytes * kept + size_bytes
        self.bytes_per_token = self._bytes / self._tokens
        if not sizes_agree:
            return _NO_SURPRISE
        return Surprise(
            self._surprise(counted, counted.hit_tokens, counted.expected_hit_bytes),
            self._surprise(counted, counted.reach_tokens, counted.expected_reach_bytes),
        )

    def _surprise(self, counted: Counted, hit_tokens: float | None, expected_bytes: int) -> float:
        if hit_tokens is None:
            return 0
        tolerance_bytes = TOLERANCE * counted.size_bytes
        surprise_bytes = min(1, hit_tokens / counted.tokens) * counted.size_bytes - expected_bytes
        # Engines also hit on their own earlier reply, and on blocks smaller than ours.
        unseen_bytes = counted.prompts * (LARGE_BLOCK_BYTES + 2 * self.reply_tokens * self.bytes_per_token)
        return 0 if -tolerance_bytes < surprise_bytes < tolerance_bytes + unseen_bytes else surprise_bytes


def corrected_scale(capacity_scale: float, capacity_bytes: int, surprise_bytes: float) -> float:
    """Moves a cache's size by half of the bytes that hit or missed unexpectedly."""
    return plausible_scale(capacity_scale + surprise_bytes / max(1, capacity_bytes) / 2)


def plausible_scale(capacity_scale: float) -> float:
    return min(MAX_CAPACITY_SCALE, max(MIN_CAPACITY_SCALE, capacity_scale))
