"""What pools say of each other: which one takes a model, and which one a request falls back to, under what name."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from routing.config.pool import Fallback, PoolSettings


def model_in(target: PoolSettings, fallback: Fallback, sent_as: str) -> str | None:
    """The name under which `target` takes a request that the pool before it sends as `sent_as`. None: it has none."""
    if fallback.model:
        return fallback.model
    if not target.models or sent_as in target.models:
        return sent_as
    return target.models[0] if len(target.models) == 1 else None


def check_links(pools: Sequence[PoolSettings]) -> None:
    """Raises ValueError with the cause and the fix."""
    by_name = {pool.name: pool for pool in pools}
    for pool in pools:
        for fallback in pool.fallback_to:
            _check_fallback(pool, fallback, by_name)
    try:
        TopologicalSorter({pool.name: [each.pool for each in pool.fallback_to] for pool in pools}).prepare()
    except CycleError as error:
        loop = " -> ".join(reversed(error.args[1]))
        raise ValueError(f"`fallbackTo` makes a loop, {loop}; remove one of its steps") from None
    taken_by = {model: pool.name for pool in reversed(pools) for model in pool.models}
    fallen_back_to = {fallback.pool for pool in pools for fallback in pool.fallback_to}
    for pool in pools:
        _check_models(pool, taken_by, pool.name in fallen_back_to)


def _check_fallback(pool: PoolSettings, fallback: Fallback, by_name: Mapping[str, PoolSettings]) -> None:
    step = f"pool {pool.name} falls back to {fallback.pool}"
    if not (target := by_name.get(fallback.pool)):
        raise ValueError(f"{step}, and there is no such pool. The pools are {', '.join(by_name)}")
    offered = [*target.models, *(match.model.value for rule in target.model_rewrites for match in rule.matches)]
    if fallback.model and target.models and fallback.model not in offered:
        raise ValueError(
            f"{step} as {fallback.model!r}, which {target.name} does not list. "
            f"Add it to that pool's `models`, or name one of {', '.join(offered)}"
        )
    has_none_in_common = {*pool.models, *_rewritten_to(pool)}.isdisjoint(target.models)
    if not fallback.model and len(target.models) > 1 and has_none_in_common:
        raise ValueError(f"{step}, which has several models. Give `model`: one of {', '.join(offered)}")


def _check_models(pool: PoolSettings, taken_by: Mapping[str, str], is_fallen_back_to: bool) -> None:
    """The first pool to list a model takes its requests. A later one lists it to say that its servers have it too."""
    rewritten_to = _rewritten_to(pool)
    for model in pool.models:
        if taken_by[model] != pool.name and not is_fallen_back_to and model not in rewritten_to:
            raise ValueError(
                f"the model {model!r} is listed by the pools {taken_by[model]} and {pool.name}, and the second would "
                "get none of its requests. Keep one, or name the second in the first's `fallbackTo`"
            )
    for model in rewritten_to:
        if _names_what_it_serves(pool) and model not in pool.models and model in taken_by:
            raise ValueError(
                f"pool {pool.name} rewrites to {model!r}, which only pool {taken_by[model]} lists, and a rewrite never "
                f"leaves its pool. Move the rule there, or use `fallbackTo`. If {pool.name}'s servers have that model "
                f"too, add it to its `models`, and put the pool after {taken_by[model]}"
            )


def _names_what_it_serves(pool: PoolSettings) -> bool:
    """One that lists only aliases says what its servers have by rewriting to it."""
    aliases = {match.model.value for rule in pool.model_rewrites for match in rule.matches}
    if not all(rule.matches for rule in pool.model_rewrites):
        aliases = set(pool.models)
    return bool(set(pool.models) - (aliases - set(_rewritten_to(pool))))


def _rewritten_to(pool: PoolSettings) -> list[str]:
    return [target.model_rewrite for rule in pool.model_rewrites for target in rule.targets]
