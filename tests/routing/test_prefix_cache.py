import random
from collections import OrderedDict

import pytest

from routing.kv_cache.prefix_cache import PrefixCache


def random_chain(rng):
    path = [rng.random() < 0.2 for _ in range(rng.randint(1, 20))]
    return [hash(tuple(path[: n + 1])) for n in range(len(path))]


@pytest.mark.parametrize("seed", range(5))
def test_runs_behave_as_single_blocks_would(seed):
    rng, cache, idle, running = random.Random(seed), PrefixCache(int), OrderedDict(), []
    for _ in range(1500):
        if running and rng.random() < 0.55:
            chain = running.pop(rng.randrange(len(running)))
            cache.unpin(chain, len(chain), len(chain))
            idle |= {block: None for block in reversed(chain) if not any(block in other for other in running)}
        else:
            chain, pinned = random_chain(rng), set().union(*running)
            held = sum(block in pinned or block in idle for block in chain)
            assert cache.match(chain) == (held, len(pinned.intersection(chain)))
            assert cache.pin(chain, len(chain)) == held
            running.append(chain)
            for block in chain:
                idle.pop(block, None)
        pinned = set().union(*running)
        excess = min(len(idle), len(idle) + len(pinned) - 60)
        assert set(cache.evict(60)) == {idle.popitem(last=False)[0] for _ in range(excess)}
        assert (cache.pinned_size, cache.size, cache.blocks) == (len(pinned), *[len(pinned) + len(idle)] * 2)


def test_replies_take_room_until_they_are_evicted():
    rng, cache = random.Random(1), PrefixCache(lambda blocks: 10 * blocks)
    for _ in range(1000):
        chain = random_chain(rng)
        size = 10 * len(chain) + rng.randrange(10)
        cache.pin(chain, size)
        cache.unpin(chain, size, size + rng.randrange(50))
        cache.evict(500)
        assert cache.size == sum(run.size for run in cache.idle) <= 500
    cache.evict(0)
    assert (cache.size, cache.pinned_size, cache.blocks, cache.run_from) == (0, 0, 0, {})


def test_one_prompt_sent_again_and_again_leaves_few_runs():
    cache = PrefixCache(int)
    for _ in range(1000):
        cache.pin([1, 2], 3)
        cache.unpin([1, 2], 3, 4)
    assert len(cache.idle) < 10
    assert cache.size == 2 + 2 * 1000
