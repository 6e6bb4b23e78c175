"""How large a sampler's cache may grow. The plan and the sampler go by the same rule."""

from .plan import Plan

CACHE_SHARE = 0.6  # of the memory that the weights and the optimizer leave
_LEAST_TOKENS, _CONTEXTS_KEPT = 4096, 4


def cache_tokens(cache_bytes: float, bytes_a_token: int, context: int) -> int:
    """As many as fit, up to a few whole contexts."""
    return min(max(int(cache_bytes / max(bytes_a_token, 1)), _LEAST_TOKENS), _CONTEXTS_KEPT * context)


def planned_cache(plan: Plan) -> tuple[int, int]:
    """The tokens and the bytes of one rank's cache, while it samples tries. A recurrent model's states take half."""
    layers, cards = plan.architecture.layers, plan.settings.gpus if plan.layout.parallelism.splits_layers else 1
    bytes_a_token = int(plan.memory.float_bytes * sum(layer.cached_width for layer in layers))
    share = CACHE_SHARE / (2 if any(layer.state_size for layer in layers) else 1)
    tokens = cache_tokens(share * cards * plan.bytes_for_a_cache(), bytes_a_token, plan.longest)
    return tokens, tokens * bytes_a_token
