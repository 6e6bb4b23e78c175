"""Finds the layers to adapt from the architecture, and adds the adapter."""

import re
from collections.abc import Sequence

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..config import Settings
from ..errors import UserError

_MLP = re.compile(r"mlp|feed_forward|ffn|moe|expert|\bfc\d")
_ROUTED = re.compile(r"\.(gate|router|shared_expert_gate)$|\.router\.|\.experts\.")


def find_targets(model: PreTrainedModel, wanted: Sequence[str]) -> list[str]:
    """Full module paths. Short names would also match fused experts, which PEFT then adapts."""
    head = model.get_output_embeddings()
    paths = [
        path
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and not _ROUTED.search(path)
    ]
    groups = {"mlp": [path for path in paths if _MLP.search(path)]}
    groups["attention"] = [path for path in paths if not _MLP.search(path)]
    groups["all-linear"] = paths
    found: set[str] = set()
    for target in wanted:
        matches = groups.get(target, [path for path in paths if f".{path}".endswith(f".{target}")])
        is_absent_half = {"attention", "mlp"} <= set(wanted) and target in groups and paths
        if not matches and not is_absent_half:
            names = dict.fromkeys(path.rpartition(".")[2] for path in paths)
            raise UserError(
                f"The LoRA target {target!r} matches no layer. Choose from: attention, mlp, {', '.join(names)}."
            )
        found.update(matches)
    return [path for path in paths if path in found]


def add_adapter(model: PreTrainedModel, settings: Settings, trained_token_ids: Sequence[int] = ()) -> PeftModel:
    targets = find_targets(model, settings.lora_targets)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        lora_dropout=settings.lora_dropout,
        target_modules=targets,
        fan_in_fan_out=isinstance(model.get_submodule(targets[0]), Conv1D),
        trainable_token_indices=_token_rows(model, list(trained_token_ids)),
    )
    torch.manual_seed(settings.seed)
    return get_peft_model(model, config)


def _token_rows(model: PreTrainedModel, token_ids: list[int]) -> dict[str, list[int]] | list[int] | None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not token_ids or head.weight is embedding.weight:
        return token_ids or None  # PEFT keeps a tied head in step by itself
    return {path: token_ids for path, module in model.named_modules() if module is embedding or module is head}


@torch.no_grad()
def unlearned_tokens(model: PreTrainedModel, token_ids: Sequence[int]) -> list[int]:
    """Tokens that pre-training never saw. Their rows are near zero, or near copies of other such rows.

    No adapter can make the model tell such a token from its look-alikes, so its rows have to be trained too.
    """
    found: set[int] = set()
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        weight = layer.weight
        norms = torch.cat([rows.float().norm(dim=1) for rows in weight.split(8192)])
        wanted = weight[list(token_ids)].float()
        distances = torch.cat([torch.cdist(wanted, rows.float()) for rows in weight.split(8192)], dim=1)
        nearest_other = distances.topk(2, largest=False).values[:, 1]
        suspect = torch.minimum(norms[list(token_ids)], nearest_other) < 0.1 * norms.median()
        found.update(token_id for token_id, flagged in zip(token_ids, suspect.tolist(), strict=True) if flagged)
    return sorted(found)
