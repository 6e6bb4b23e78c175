"""Takes a run from settings to a finished folder. Everything that can be refused is refused before weights load."""

from __future__ import annotations

import json
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from . import hub
from .backends import Backend, choose_backend
from .config import Settings
from .console import say
from .dataset.corpus import Corpus
from .dataset.identity import Facts
from .dataset.index import BAD_ROW
from .dataset.labels import Labeller, read_template
from .dataset.summary import announce, announce_losses
from .dataset.training_data import TrainingData
from .errors import UserError
from .identity_training import ADJUSTABLE, IdentityTraining
from .run import Run

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_LIBRARIES = ("zen-trainer", "torch", "transformers", "tokenizers", "peft", "bitsandbytes", "accelerate")


def train(settings: Settings) -> Run:
    corpus = Corpus(settings)
    run, request = Run(settings.output_dir), _request(settings, corpus)
    run.check_available(request, settings.overwrite)
    if Path(settings.base_model).resolve() in (run.folder.resolve(), *(c.resolve() for c in run.checkpoints())):
        raise UserError(
            f"The base model lies in {run.folder}, which this run would replace. Choose another --output-dir."
        )
    if settings.dry_run:
        say(json.dumps(_as_json(settings), indent=2, ensure_ascii=False))
        return run
    if run.is_finished and not settings.overwrite:
        say(f"{run.folder} already holds this run, finished. Nothing was changed; --overwrite trains it again.")
        return run

    config = hub.load_config(settings.base_model, settings.trust_remote_code)
    data = TrainingData(corpus, Labeller.for_run(settings, config), settings)
    backend = choose_backend(settings, config)
    identity = None
    if settings.identity:
        facts = Facts.of(settings.identity, settings.maker, settings.base_model, config, backend.parameter_count)
        identity = IdentityTraining(settings, facts, data)
    announce(data, settings)
    _check_model_takes(data, config)

    checkpoint = None if settings.overwrite else next(reversed(run.checkpoints()), None)
    say(f"Resuming from {checkpoint}." if checkpoint else f"Loading {settings.base_model}.")
    backend.load(data, checkpoint)
    run.start(request, resume=checkpoint is not None)
    try:
        if identity:
            identity.add_replay(backend, run)
            settings = identity.adjusted()
        _fit(backend, settings, config, data, run)
    except BaseException as error:
        run.update(status="interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
        raise
    say(f"Done. The {'adapter' if settings.use_lora else 'model'} is in {run.folder}")
    return run


def _fit(backend: Backend, settings: Settings, config: PretrainedConfig, data: TrainingData, run: Run) -> None:
    def write_result(folder: Path) -> None:
        backend.save(folder)
        _save_tokenizer(data.labeller, settings.base_model, config, folder)

    run.update(backend=backend.name, settings=_as_json(settings), data=data.summary(), versions=_versions())
    _list_bad_rows(data, run)
    backend.train(settings, data, run)
    if not data.is_whole:
        say(f"Counted over the {data.summary()['tokenized']:,} conversations that were tokenized:")
        announce_losses(data, settings)
        _list_bad_rows(data, run)
    run.write_json("training_config.json", run.record["settings"])
    run.finish(write_result, data=data.summary())


def _request(settings: Settings, corpus: Corpus) -> dict[str, Any]:
    """What makes two commands the same run. Files count by their content, not by their path."""
    request = settings.model_dump(mode="json", exclude={"output_dir", "overwrite", "dry_run"})
    request["data"] = corpus.fingerprint
    if settings.chat_template:
        request["chat_template"] = xxhash.xxh3_64_hexdigest(read_template(settings.chat_template).encode())
    if not settings.data:
        request["kept_from_the_identity_recipe"] = sorted(settings.given & ADJUSTABLE)
    return request


def _as_json(settings: Settings) -> dict[str, Any]:
    return settings.model_dump(mode="json") | {"lora_alpha": settings.lora_alpha or 2 * settings.lora_rank}


def _check_model_takes(data: TrainingData, config: PretrainedConfig) -> None:
    text_config, labeller = config.get_text_config(), data.labeller
    context = getattr(text_config, "max_position_embeddings", None)
    if context and data.longest > context:
        raise UserError(
            f"The base model reads at most {context:,} tokens, and sequences reach {data.longest:,}. "
            f"Pass --max-seq-length {context}."
        )
    if labeller.has_seen_chats and max(labeller.template.control_ids) >= text_config.vocab_size:
        raise UserError(
            "The chat template uses tokens that the tokenizer has and the model's embeddings lack. "
            "Resize the model with resize_token_embeddings and save it, or pass another --chat-template."
        )


def _list_bad_rows(data: TrainingData, run: Run) -> None:
    if BAD_ROW in data.summary()["dropped"]:
        run.write_bad_rows(data.bad_rows())
        say(f"The skipped rows, with their reasons, are in {run.folder / 'bad_rows.jsonl'}")


def _save_tokenizer(labeller: Labeller, base_model: str, config: PretrainedConfig, folder: Path) -> None:
    """With the template that was trained, and the tokens at which the result stops."""
    labeller.tokenizer.save_pretrained(folder)
    if labeller.has_seen_chats:
        generation = hub.load_generation_config(base_model, config)
        stop_ids = labeller.template.stop_ids
        if stop_ids[0] not in labeller.model_stop_ids:
            stop = labeller.tokenizer.convert_ids_to_tokens(stop_ids[0])
            say(f"The base model does not stop at {stop}, as answers now do. Serve with the run's generation config.")
        generation.eos_token_id = stop_ids
        generation._from_model_config = False  # or transformers would rebuild it from the base's config
        generation.to_json_file(folder / "generation_config.json")


def _versions() -> dict[str, str]:
    installed = {distribution.name: distribution.version for distribution in metadata.distributions()}
    return {name: installed[name] for name in _LIBRARIES if name in installed}
