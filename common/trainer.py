"""Takes a run from settings to a finished folder. Everything that can be refused is refused before weights load."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from . import hub
from .backends import Backend, check_packages, make_backend
from .config import Settings
from .console import say, silence
from .dataset.corpus import Corpus
from .dataset.identity import Facts
from .dataset.index import BAD_ROW
from .dataset.labels import Labeller, read_template
from .dataset.summary import announce, announce_losses
from .dataset.training_data import TrainingData
from .deepspeed_config import read_deepspeed_config, with_its_total_batch
from .errors import UserError
from .hardware import this_machine
from .identity_training import ADJUSTABLE, IdentityTraining
from .launch import equivalent_command, launch
from .planner.cost import DEFAULT_SAMPLES, Workload
from .planner.memory import Layout
from .planner.plan import Plan, make_plan
from .planner.report import describe, verdict
from .planning import find_architecture, find_machine, refuse_unless_it_fits, why_not_here
from .ranks import Ranks
from .run import Run
from .twins import with_twin

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_LIBRARIES = ("zen-trainer", "torch", "transformers", "tokenizers", "peft", "bitsandbytes", "accelerate", "deepspeed")
_NOT_PART_OF_A_RUN = {"output_dir", "overwrite", "dry_run", "force", "node_rank", "master_addr", "master_port"}
_FINISHED = "finished"


def train(settings: Settings) -> Run:
    """In one process; as the launcher of several ranks; or as one of those ranks."""
    ranks = Ranks.from_environment()
    settings = with_its_total_batch(ranks.applied_to(settings))
    if settings.nnodes > 1 and not settings.master_addr and not ranks.were_launched:
        raise UserError("--nnodes needs --master-addr, the address at which the others reach machine 0.")
    if not ranks.is_first:
        silence()
    if ranks.were_launched and not settings.dry_run:
        ranks.join(on_gpus=this_machine().device == "cuda")
    run = _train(settings, ranks)
    if ranks.were_launched and not settings.dry_run:
        ranks.leave()
    return run


def show_dry_run(settings: Settings, program: Sequence[str]) -> None:
    corpus = Corpus(settings)
    Run(settings.output_dir).check_available(_request(settings, corpus), settings.overwrite)
    machine = find_machine(settings)
    plan = make_plan(find_architecture(settings), settings, machine, settings.max_seq_length)
    say(f"Settings {json.dumps(_as_json(settings), ensure_ascii=False)}")
    if not machine.is_local:
        say(f"This machine does not have {settings.gpus} GPUs, so the plan assumes them to be {machine.name}.")
    say(describe(plan, Workload.assumed(plan, len(corpus.splits["train"]) or DEFAULT_SAMPLES)))
    say(verdict(plan))
    say(f"Launch command: {equivalent_command(settings, program)}")


def _train(settings: Settings, ranks: Ranks) -> Run:
    if settings.dry_run:
        show_dry_run(settings, [word for word in sys.argv if word != "--dry-run"])
        return Run(settings.output_dir)
    corpus = Corpus(settings)
    run, request = Run(settings.output_dir, writes=ranks.is_first), _request(settings, corpus)
    if any(other != request for other in ranks.from_all(request)):
        raise UserError("The machines have different data or settings. Give each the same files and command.")
    # With several machines, only the first rank knows the folder, and the others must be there to hear from it.
    if ranks.were_launched or settings.nnodes == 1:
        start = ranks.decide(partial(_where_to_start, settings, run, request))
        if start == _FINISHED:
            say(f"{run.folder} already holds this run, finished. Nothing was changed; --overwrite trains it again.")
            return run

    plan = ranks.decide(partial(_plan_for_weights, settings, ranks))
    if not ranks.were_launched and plan.layout.sharding not in ("none", "layers"):
        _launch(plan)
        return Run(settings.output_dir)
    plan = replace(plan, model=replace(plan.model, settings=settings))  # paths may differ between machines
    _train_here(plan, corpus, run, request, start if isinstance(start, Path) else None, ranks)
    return run


def _where_to_start(settings: Settings, run: Run, request: dict[str, Any]) -> Path | str | None:
    run.check_available(request, settings.overwrite)
    if Path(settings.base_model).resolve() in (run.folder.resolve(), *(c.resolve() for c in run.checkpoints())):
        raise UserError(
            f"The base model lies in {run.folder}, which this run would replace. Choose another --output-dir."
        )
    if settings.overwrite:
        return None
    return _FINISHED if run.is_finished else next(reversed(run.checkpoints()), None)


def _plan_for_weights(settings: Settings, ranks: Ranks) -> Plan:
    """Before anything is downloaded, and so before the data's lengths are known: do the weights fit at all?"""
    machine = this_machine(settings.gpus)
    reason = why_not_here(settings, machine)
    if reason and (machine.device == "cuda" or not ranks.were_launched):
        raise UserError(reason)
    machine = find_machine(settings, "cpu" if reason else None)
    plan = make_plan(find_architecture(settings), settings, machine, longest=2)
    if not plan.fits:
        plan = make_plan(plan.model.architecture, settings, machine, settings.max_seq_length)
    refuse_unless_it_fits(plan)
    check_packages(plan)
    return plan


def _launch(plan: Plan) -> None:
    settings = plan.settings
    place = "one for each GPU" if plan.machine.device == "cuda" else "on the CPU, since this machine has no NVIDIA GPU"
    say(f"Starting {settings.gpus} of {settings.ranks} ranks, {place}.")
    launch(settings)


def _train_here(
    plan: Plan, corpus: Corpus, run: Run, request: dict[str, Any], checkpoint: Path | None, ranks: Ranks
) -> None:
    settings, architecture = with_twin(plan.settings), plan.model.architecture
    config = hub.load_config(settings.base_model, settings.trust_remote_code)
    data = TrainingData(corpus, Labeller.for_run(settings, config), settings)
    identity = None
    if settings.identity:
        facts = Facts.of(settings.identity, settings.maker, settings.base_model, config, architecture.total_parameters)
        identity = IdentityTraining(settings, facts, data)
    announce(data, settings)
    _check_model_takes(data, config)

    longest = max(data.longest, identity.longest_replay if identity else 0)
    stored_layout = ranks.decide(lambda: _stored_layout(run, request) if checkpoint else None)
    plan = make_plan(architecture, settings, plan.machine, longest)
    plan = replace(plan, layout=stored_layout or plan.layout)
    if not ranks.were_launched and plan.layout.sharding == "zero3":  # the weights fit one GPU, but not with this data
        return launch(plan.settings.model_copy(update={"base_model": request["base_model"]}))
    say(describe(plan, Workload(data.total_steps(settings) * settings.global_batch, data.mean_tokens)))
    refuse_unless_it_fits(plan)
    if checkpoint and not all(ranks.from_all(checkpoint.exists())):
        raise UserError(f"Not every machine has {checkpoint}. Copy it to each, or use a shared --output-dir.")

    backend = make_backend(plan, config, ranks)
    say(f"Resuming from {checkpoint}." if checkpoint else f"Loading {settings.base_model}.")
    backend.load(data, checkpoint)
    run.start(request, resume=checkpoint is not None)
    try:
        if identity:
            identity.add_replay(backend, run, ranks)
            settings = identity.adjusted()
        _fit(backend, settings, config, data, run)
    except BaseException as error:
        run.update(status="interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
        raise
    return say(f"Done. The {'adapter' if settings.use_lora else 'model'} is in {run.folder}")


def _stored_layout(run: Run, request: dict[str, Any]) -> Layout | None:
    """A resumed run keeps its layout, whatever memory is free now, unless it is asked for another."""
    stored = run.record["request"]
    is_same = all(stored[name] == request[name] for name in ("packing", "pack_tokens", "gradient_checkpointing"))
    return Layout(**run.record["layout"]) if is_same else None


def _fit(backend: Backend, settings: Settings, config: PretrainedConfig, data: TrainingData, run: Run) -> None:
    run.update(backend=backend.name, settings=_as_json(settings), data=data.summary(), versions=_versions())
    _list_bad_rows(data, run)
    backend.train(settings, data, run)
    if not data.is_whole:
        say(f"Counted over the {data.summary()['tokenized']:,} conversations that were tokenized:")
        announce_losses(data, settings)
        _list_bad_rows(data, run)
    write_weights = backend.collect_result()

    def write_result(folder: Path) -> None:
        write_weights(folder)
        _save_tokenizer(data.labeller, settings.base_model, config, folder)

    run.write_json("training_config.json", run.record["settings"])
    run.finish(write_result, data=data.summary())


def _request(settings: Settings, corpus: Corpus) -> dict[str, Any]:
    """What makes two commands the same run. Files count by their content, not by their path."""
    request = settings.model_dump(mode="json", exclude=_NOT_PART_OF_A_RUN)
    request["data"] = corpus.fingerprint
    if settings.chat_template:
        request["chat_template"] = xxhash.xxh3_64_hexdigest(read_template(settings.chat_template).encode())
    if settings.deepspeed_config:
        request["deepspeed_config"] = read_deepspeed_config(settings.deepspeed_config)[1]
    if not settings.data:
        request["kept_from_the_identity_recipe"] = sorted(settings.given & ADJUSTABLE)
    return request


def _as_json(settings: Settings) -> dict[str, Any]:
    return settings.model_dump(mode="json") | {"lora_alpha": settings.alpha}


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
