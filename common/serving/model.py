"""A model behind the server: from a request to prompt ids, by training's own code, and to how it is sampled."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..dataset.chat.calls import CallSyntax, call_syntax
from ..dataset.chat.labels import Labeller
from ..dataset.conversation import BadRow
from ..dataset.read.calls import order_results
from ..sampling.sampler import Sampler, Sampling
from .api import ApiError, PromptTooLong, Request

USUAL_TOKENS = 4096  # of an answer, unless its request says otherwise
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty")
_SAMPLING_FIELDS += ("repetition_penalty",)


@dataclass
class ServedModel:
    """Only one thread at a time may build prompts, since quoting a control token switches the tokenizer's mode."""

    name: str
    labeller: Labeller
    sampler: Sampler
    thinks: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)  # fields of `Sampling`, for what a request leaves out

    @cached_property
    def syntax(self) -> CallSyntax | None:
        return call_syntax(self.labeller)

    def template_options(self, request: Request) -> dict[str, Any]:
        """With them, training builds the same prompt, whether or not the answer has reasoning."""
        thinks = self.thinks and request.thinks is not False and self.labeller.template.uses("enable_thinking")
        return ({"enable_thinking": True} if thinks else {}) | request.conversation.get("template_options", {})

    def prompt(self, request: Request) -> list[int]:
        """Raises BadRow for what the template refuses, and PromptTooLong."""
        messages, tools = request.conversation["messages"], request.conversation.get("tools")
        if not messages:
            raise BadRow("it has no message")
        if tools and (self.syntax is None or self._drops_tools):
            raise BadRow("this model's template has no place for tools; train it with --chat-template chatml-tools")
        json.dumps(request.conversation, ensure_ascii=False).encode()  # refuses half of a surrogate pair
        order_results(messages)
        context = self.sampler.context
        text = self.labeller.prompt_text(messages, tools, options=self.template_options(request))
        if estimate := self.labeller.encoder.estimate_past(text, context):
            raise PromptTooLong(estimate.tokens, context)
        prompt = self.labeller.encoder.encode(text)
        if len(prompt) >= context:
            raise PromptTooLong(len(prompt), context)
        return prompt

    def sampling(self, request: Request, choice: int) -> Sampling:
        options = request.options
        fields = dict(self.defaults)
        fields |= {name: getattr(options, name) for name in _SAMPLING_FIELDS if getattr(options, name) is not None}
        fields["top_k"] = max(fields.get("top_k", 0), 0)
        bias = {int(token): offset for token, offset in options.logit_bias.items()}
        if max(bias, default=0) >= len(self.labeller.tokenizer):
            raise ApiError(400, f"logit_bias names the token {max(bias)}, which this model does not have.")
        seed = None if options.seed is None else (options.seed + choice) % 2**31
        stop_ids = self.labeller.template.stop_ids
        return Sampling(stop_ids, request.max_tokens or USUAL_TOKENS, logit_bias=bias, seed=seed, **fields)

    @cached_property
    def _drops_tools(self) -> bool:
        return self.labeller.drops_tools
