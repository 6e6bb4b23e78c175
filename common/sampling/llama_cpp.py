"""A sampler on llama.cpp's server. Its log-probabilities are the model's own at a temperature of 1."""

import math
from collections.abc import Iterator
from typing import Any

from .remote import RemoteSampler, common_fields
from .sampler import Answer


class LlamaCppSampler(RemoteSampler):
    """Its penalties count the prompt's tokens too."""

    program, route = "llama.cpp", "/completion"

    def _ask_for_the_context(self) -> int:
        return self.ask("/props").json()["default_generation_settings"]["n_ctx"]

    def _body(self, answer: Answer, tokens: int) -> dict[str, Any]:
        how = answer.sampling
        return common_fields(answer) | {
            **{"n_predict": tokens, "repeat_penalty": how.repetition_penalty, "repeat_last_n": self.context},
            "logit_bias": list(how.logit_bias.items()),
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            **{"return_tokens": True, "n_probs": 1, "cache_prompt": True, "return_progress": True},
        }

    def _take(self, chunks: Iterator[Any], answer: Answer) -> None:
        predicted = 0
        for chunk in chunks:
            if "prompt_progress" in chunk:
                answer.cached_tokens = chunk["prompt_progress"]["cache"]
                continue
            log_probs = {each["id"]: each["logprob"] for each in chunk.get("completion_probabilities", ())}
            tokens = chunk["tokens"]
            if tokens and chunk["tokens_predicted"] > predicted + len(tokens):
                # It withholds a token that ends inside a character, and sends only its text, with the next.
                tokens = self.ask("/tokenize", {"content": chunk["content"]}).json()["tokens"]
            predicted = chunk["tokens_predicted"]
            for token in tokens:
                answer.add(token, log_probs.get(token, math.nan))
            if chunk["stop"]:
                answer.end("stop" if chunk["stop_type"] == "eos" else "length")
