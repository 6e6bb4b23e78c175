"""Fetches a model's small files, its config and tokenizer, and explains what went wrong when that fails."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import UserError, first_line

if TYPE_CHECKING:
    from transformers import GenerationConfig, PretrainedConfig, PreTrainedTokenizerBase


def load_config(base_model: str, trust_remote_code: bool) -> PretrainedConfig:
    _check_exists(base_model)
    from transformers import AutoConfig

    with explained(base_model, "config"):
        return AutoConfig.from_pretrained(base_model, trust_remote_code=trust_remote_code)


def load_tokenizer(base_model: str, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    with explained(base_model, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(base_model, trust_remote_code=trust_remote_code)
    # Given a folder without tokenizer files, transformers builds a tokenizer with no vocabulary.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise UserError(f"{base_model} has no tokenizer. Save one into that folder with save_pretrained.")
    return tokenizer


def load_generation_config(base_model: str, config: PretrainedConfig) -> GenerationConfig:
    from transformers import GenerationConfig
    from transformers.utils import cached_file

    with explained(base_model, "generation config"):
        if cached_file(base_model, "generation_config.json", _raise_exceptions_for_missing_entries=False):
            return GenerationConfig.from_pretrained(base_model)
        return GenerationConfig.from_model_config(config)


def load_stop_ids(base_model: str, config: PretrainedConfig) -> list[int]:
    """The tokens at which a server stops this model."""
    stops = load_generation_config(base_model, config).eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or [])


@contextmanager
def explained(base_model: str, part: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"The {part} of {base_model} needs code that comes with the model. "
                "Read that code, then pass --trust-remote-code to run it."
            ) from error
        raise UserError(f"Cannot load the {part} of {base_model}: {first_line(error)} Check --base-model.") from error


def _check_exists(base_model: str) -> None:
    path = Path(base_model)
    if path.is_dir():
        if (path / "adapter_config.json").exists():
            raise UserError(f"{path} holds an adapter, not a model. Give --base-model the model it was trained on.")
        if not (path / "config.json").exists():
            raise UserError(f"{path} has no config.json. Give --base-model a folder written by save_pretrained.")
        return

    import httpx
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download(base_model, "config.json")
    except errors.HFValidationError as error:
        raise UserError(f"{base_model} is neither a folder nor a hub id (OWNER/NAME). Check --base-model.") from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, httpx.HTTPError) as error:
        answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        if isinstance(answer, errors.HfHubHTTPError) and answer.response.status_code in (401, 403, 404):
            raise UserError(
                f"There is no folder {base_model}, and the hub does not give out such a model "
                f"(HTTP {answer.response.status_code}). Check the name; for a gated or private one, run: hf auth login"
            ) from error
        raise UserError(
            f"Cannot reach the Hugging Face hub for {base_model}, and it is not in the local cache. "
            "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or give --base-model a folder."
        ) from error
