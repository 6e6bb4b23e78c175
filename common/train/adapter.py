"""The adapter that a run begins with. Its names, first values and file are the same on every backend."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from ..console import say
from ..dataset.training_data import TrainingData
from ..distributed.ranks import Ranks
from ..modeling.loading import Loader, Placement
from ..modeling.lora import Adapter, saved_token_ids, unlearned_tokens
from ..settings.recipes import starting_adapter
from ..settings.schema import Settings


def add_adapter(
    model: PreTrainedModel, settings: Settings, data: TrainingData | None, checkpoint: Path | None, ranks: Ranks
) -> Adapter:
    """Adds the adapter in place: new, or from the checkpoint or the --from run."""
    start = checkpoint or starting_adapter(settings)
    token_ids = saved_token_ids(start) if start else []
    if data and not checkpoint:
        token_ids = list(dict.fromkeys([*token_ids, *_tokens_to_learn(model, settings, data, ranks)]))
    return Adapter(model, settings, token_ids, start)


class AdapterOutline:
    """For a backend with a model of its own. Only the embeddings and the head are read, and they are not kept."""

    def __init__(
        self, settings: Settings, config: PretrainedConfig, data: TrainingData | None, checkpoint: Path | None
    ) -> None:
        loader = Loader(settings.replace(quantization="none"), config, torch.float32, Placement())
        loader.load_ends()
        self.adapter = add_adapter(loader.model, settings, data, checkpoint, Ranks())
        self.first_values: dict[str, Tensor] = {
            name: self.adapter.first_value(name, parameter.shape) if parameter.is_meta else parameter.detach().clone()
            for name, parameter in loader.model.named_parameters()
            if parameter.requires_grad
        }
        loader.model.to("meta")


def _tokens_to_learn(model: PreTrainedModel, settings: Settings, data: TrainingData, ranks: Ranks) -> list[int]:
    asked = settings.train_control_tokens
    if not data.labeller.has_seen_chats or asked is False or (settings.tasks and not asked):
        return []
    control_ids = data.labeller.template.control_ids
    token_ids = control_ids if asked else ranks.decide(partial(unlearned_tokens, model, control_ids))
    if token_ids:
        tokens = " ".join(data.labeller.tokenizer.convert_ids_to_tokens(token_ids))
        say(f"Training the embeddings of {tokens} too{'' if asked else ': the base model never learned them'}.")
    return token_ids
