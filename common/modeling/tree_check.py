"""Decides whether tree packing serves a model exactly: by its config, then by trying a small tree on it."""

from typing import Any

import torch
from torch.nn.functional import linear
from transformers import PreTrainedModel

from ..dataset.packing import trial_tree, why_trial_failed
from ..errors import first_line
from .attention import TreeUnsupported, tree_attention
from .device import Compute
from .loss import tree_hidden_states, with_head

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def why_no_tree(model: PreTrainedModel, compute: Compute, longest: int) -> str | None:
    return _ruled_out_by_config(model, longest) or _ruled_out_by_trial(model, compute)


def _ruled_out_by_config(model: PreTrainedModel, longest: int) -> str | None:
    config = model.config.get_text_config()
    other_layers = sorted(set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS)
    if other_layers or model._is_stateful:
        return f"it has recurrent or other layers that are not plain attention ({', '.join(other_layers) or 'state'})"
    if not model._supports_attention_backend:
        return "its attention cannot be replaced"
    if getattr(config, "final_logit_softcapping", None):
        return "it soft-caps its logits"
    if longest > _rescaled_beyond(config):
        return "its rotary embedding changes with the longest sequence in a batch"
    return None


def _rescaled_beyond(config: Any) -> float:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("dynamic", "longrope"):
        return float("inf")
    return rope.get("original_max_position_embeddings") or config.max_position_embeddings


@torch.no_grad()
def _ruled_out_by_trial(model: PreTrainedModel, compute: Compute) -> str | None:
    pack, path = trial_tree(model.config.get_text_config().vocab_size)
    last = torch.as_tensor(path[None], dtype=torch.long, device=compute.device)
    was_training = model.training
    try:
        with compute.autocast():
            with tree_attention(model):
                tree_hidden_states(model.train(), pack)  # attention dropout shows only in training
                packed = with_head(model, tree_hidden_states(model.eval(), pack)[-5:], linear).float()
            alone = model(input_ids=last, use_cache=False).logits[0, -5:].float()
    except TreeUnsupported as reason:
        return str(reason)
    except (TypeError, AttributeError) as error:
        return f"its decoder does not take a tree ({first_line(error)})"
    finally:
        model.train(was_training)

    return why_trial_failed(float((packed - alone).norm() / alone.norm()), compute.precision)
