"""A model behind the server: from a request to prompt ids, by training's own code, and to how it is sampled."""

import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..dataset.chat.calls import CallSyntax, call_syntax
from ..dataset.chat.labels import Labeller
from ..dataset.conversation import BadRow
from ..dataset.read.calls import order_results
from ..sampling.sampler import Sampler, Sampling
from .api import ApiError, PromptTooLong, Request

USUAL_TOKENS = 4096  # of an answer, unless its request says otherwise
_PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", *_PENALTIES)
_TOKENIZING = threading.Lock()  # quoting a control token switches the tokenizer's mode


@dataclass
class ServedModel:
    """Any thread may use it."""

    name: str
    labeller: Labeller
    sampler: Sampler
    thinks: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)  # fields of `Sampling`, for what a request leaves out

    def __post_init__(self) -> None:
        self.syntax: CallSyntax | None = None if self.labeller.drops_tools else call_syntax(self.labeller)

    def template_options(self, request: Request) -> dict[str, Any]:
        """With them, training builds the same prompt, whether or not the answer has reasoning."""
        thinks = self.thinks and request.thinks is not False and self.labeller.template.uses("enable_thinking")
        return ({"enable_thinking": True} if thinks else {}) | request.conversation.get("template_options", {})

    def prompt(self, request: Request) -> list[int]:
        """Raises BadRow for what the template refuses, and PromptTooLong."""
        messages, tools = request.conversation["messages"], request.conversation.get("tools")
        if not messages:
            raise BadRow("it has no message")
        if tools and self.syntax is None:
            raise BadRow("this model's template has no place for tools; train it with --chat-template chatml-tools")
        try:
            json.dumps(request.conversation, ensure_ascii=False).encode()
        except UnicodeError as error:
            raise BadRow("it holds half of a surrogate pair") from error
        order_results(messages)
        context = self.sampler.context
        text = self.labeller.prompt_text(messages, tools, options=self.template_options(request))
        with _TOKENIZING:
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
