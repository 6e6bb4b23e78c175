"""A sampler on vLLM's server. Its log-probabilities are at the temperature only with the flags in FLAGS."""

from collections.abc import Iterator
from typing import Any

from .remote import RemoteSampler, common_fields
from .sampler import Answer

FLAGS: dict[str, str | None] = {"--logprobs-mode": "processed_logprobs", "--enable-prompt-tokens-details": None}


class VllmSampler(RemoteSampler):
    """`model` is the name under which it is asked: at first the server's own model."""

    program, route = "vLLM", "/v1/completions"
    model: str

    def _ask_for_the_context(self) -> int:
        served = self.ask("/v1/models").json()["data"][0]
        self.model = served["id"]
        return served["max_model_len"]

    def _body(self, answer: Answer, tokens: int) -> dict[str, Any]:
        how = answer.sampling
        return common_fields(answer) | {
            **{"model": self.model, "max_tokens": tokens, "repetition_penalty": how.repetition_penalty},
            "logit_bias": {str(token): offset for token, offset in how.logit_bias.items()} or None,
            **{"stop_token_ids": list(how.stop_ids), "ignore_eos": True, "add_special_tokens": False},
            **{"return_token_ids": True, "logprobs": 0},
            "stream_options": {"include_usage": True},
        }

    def _take(self, chunks: Iterator[Any], answer: Answer) -> None:
        for chunk in chunks:
            (choice,) = chunk["choices"]
            if choice["finish_reason"] in ("stop", "length"):  # the count of cached tokens follows the last of them
                usage = next(chunks, dict[str, Any]()).get("usage") or {}
                answer.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            if choice["token_ids"]:
                for token, log_prob in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True):
                    answer.add(token, log_prob)
            if choice["finish_reason"] == "length":
                answer.end("length")
