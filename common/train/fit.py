"""Whether a run fits: finds the model's shapes and the machine for the planner, and refuses what cannot fit."""

import json
import math
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..console import say, warn
from ..dataset.read.corpus import Corpus
from ..distributed.launch import equivalent_command
from ..distributed.ranks import Ranks
from ..errors import DoesNotFit, UserError
from ..families import hub
from ..modeling.twins import twin_config
from ..planner.architecture import Architecture, architecture_of, stored_bytes_per_weight
from ..planner.describe import describe, verdict
from ..planner.hardware import GIB, Machine, this_cpu, this_machine, typical_machine
from ..planner.plan import Plan
from ..planner.search import longest_that_fits, make_plan
from ..planner.timing import DEFAULT_SAMPLES, Price, Workload
from ..runs.run import Run
from ..settings.paths import quantized_cache_folder
from ..settings.registry import base_configs
from ..settings.schema import USUAL_CONTEXT_OF_A_TRY, Settings
from ..storage import nearest_existing
from .command import as_recorded, describe_command
from .corpora import corpus_for_a_run
from .data import prepare, with_real_base
from .selection import as_run_by, check_packages, refuse_what_it_cannot_do

_ASSUMED_GPU = "h200"
_BYTES_PER_TOKEN = 4


def config_fields(settings: Settings) -> dict[str, Any]:
    """The base model's config.json. For the registry's models it needs no network."""
    if settings.tiny:
        return twin_config(settings.model)
    is_listed = settings.base_model in base_configs() and not Path(settings.base_model).is_dir()
    return base_configs()[settings.base_model] if is_listed else hub.read_config(settings.base_model)


def find_architecture(settings: Settings) -> Architecture:
    """Offline for the registry's models and their twins. For any other, only config.json is fetched."""
    fields = config_fields(settings)
    if architecture := architecture_of(fields):
        return architecture
    config = hub.load_config(settings.base_model, settings.trust_remote_code)
    from ..modeling.skeleton import measure_architecture

    return measure_architecture(config, settings.trust_remote_code, stored_bytes_per_weight(fields))


def find_machine(settings: Settings, gpu_type: str | None = None, host_gib: float | None = None) -> Machine:
    """The machine to plan for. If this one cannot be meant, one with H200s is assumed."""
    if gpu_type and gpu_type.lower() != "cpu":
        return typical_machine(gpu_type, settings.gpus, host_gib)
    machine = this_cpu() if gpu_type else this_machine(settings.gpus)
    if not gpu_type and why_not_here(settings, machine):
        return typical_machine(_ASSUMED_GPU, settings.gpus, host_gib)
    if machine.device == "mps" and (settings.ranks > 1 or settings.named_sharding):
        machine = this_cpu()
    if machine.device == "cuda" and settings.backend == "mlx":  # the requirements have its CPU build
        machine = this_cpu()
    if math.isinf(machine.device_memory):
        from ..modeling.device import free_gpu_memory

        machine = replace(machine, device_memory=free_gpu_memory())
    machine = replace(machine, disk=shutil.disk_usage(nearest_existing(settings.output_dir)).free)
    if host_gib:
        memory = host_gib * GIB
        device_memory = machine.device_memory if machine.device == "cuda" else memory
        return replace(machine, host_memory=memory, device_memory=device_memory)
    return machine


def why_not_here(settings: Settings, machine: Machine) -> str | None:
    """Why this machine cannot be the one that --gpus means, if it cannot."""
    if machine.device == "cuda" and settings.gpus > machine.gpus:
        return f"--gpus is {settings.gpus}, and this machine has {machine.gpus}. Lower it."
    if machine.device != "cuda" and settings.gpus > 1 and not settings.tiny and not settings.named_sharding:
        return (
            f"--gpus is {settings.gpus}, and this machine has no NVIDIA GPU. "
            "To try several ranks on its CPU, add --tiny or name a --sharding."
        )
    return None


def check_model_fits(settings: Settings, is_rank: bool = False) -> Plan:
    """Refuses a model whose weights do not fit, before anything is downloaded and so before the data is tokenized.

    Returns the plan for the recipe's usual length, from which `fitting_length` follows.
    """
    architecture, machine = find_architecture(settings), this_machine(settings.gpus)
    reason = why_not_here(settings, machine)
    usual = make_plan(
        architecture, settings, find_machine(settings, "cpu" if reason else None), settings.max_seq_length
    )
    refuse_what_it_cannot_do(replace(usual.with_layout(pack_tokens=2), longest=2))
    if reason and (machine.device == "cuda" or not is_rank):
        raise UserError(reason)
    shortest = usual if usual.fits else make_plan(architecture, settings, usual.machine, longest=2)
    refuse_unless_it_fits(shortest if shortest.fits else usual)
    if settings.backend != "auto" or needs_ranks(usual):
        check_packages(usual, settings.backend)
    return usual


def needs_ranks(usual: Plan) -> bool:
    """Whatever the data's lengths turn out to be. One GPU needs a rank only to offload."""
    if usual.layout.offload:
        return make_plan(usual.architecture, usual.settings, usual.machine, longest=2).layout.parallelism.has_ranks
    return usual.layout.parallelism.has_ranks


def fitting_length(usual: Plan, corpus: Corpus) -> int | None:
    """Under the sharding that the usual length takes, which no single long conversation should change."""
    settings = usual.settings
    if "max_seq_length" in settings.explicit or settings.force:
        return None
    wanted = USUAL_CONTEXT_OF_A_TRY if settings.tasks else corpus.most_tokens
    return longest_that_fits(usual, max(wanted, settings.max_seq_length)) or None


def refuse_unless_it_fits(plan: Plan) -> None:
    """In memory, and the download on the disk. --force skips both."""
    settings = plan.settings
    if settings.force:
        return
    if not plan.fits:
        raise DoesNotFit(f"No weights of {settings.base_model} were fetched. {verdict(plan)} --force tries it anyway.")
    cache, lacking = hub.missing_disk_space(settings.base_model, plan.architecture.stored_bytes)
    if lacking and not settings.tiny:
        raise DoesNotFit(
            f"{cache} lacks {lacking / GIB:,.1f} GiB for the weights of {settings.base_model}. "
            "Free some space, or move the cache with HF_HOME. --force tries it anyway."
        )
    if settings.cache_quantized:
        folder = quantized_cache_folder(settings.base_model, settings.quantization)
        held = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        lacking = plan.cached_bytes - held - shutil.disk_usage(nearest_existing(folder)).free
        if lacking > 0:
            raise DoesNotFit(
                f"{folder} lacks {lacking / GIB:,.1f} GiB for --cache-quantized. Leave that out, free some space, or "
                "move the cache with ZEN_TRAINER_CACHE."
            )


def show_dry_run(settings: Settings) -> None:
    """Refuses what the real command would refuse before it loads weights."""
    run = Run(settings.output_dir)
    corpus = corpus_for_a_run(settings, run, Ranks())
    run.check_available(describe_command(settings, corpus), settings.overwrite)
    machine = find_machine(settings)
    plan = make_plan(find_architecture(settings), settings, machine, settings.max_seq_length)
    refuse_what_it_cannot_do(plan)
    say(f"Settings {json.dumps(as_recorded(settings), ensure_ascii=False)}")
    if not machine.is_local:
        say(f"This machine does not have {settings.gpus} GPUs, so the plan assumes them to be {machine.name}.")
    plan, workload = plan_for_the_data(plan, corpus)
    refuse_what_it_cannot_do(plan)
    say(describe(as_run_by(settings.backend, plan), workload, Price.typical(plan)))
    say(verdict(plan))
    say(f"Launch command: {equivalent_command(settings, [word for word in sys.argv if word != '--dry-run'])}")


def plan_for_the_data(plan: Plan, corpus: Corpus) -> tuple[Plan, Workload]:
    """With data, this fetches the tokenizer and no weights."""
    settings, rows = plan.settings, corpus.splits["train"]
    if not len(rows) and not settings.tasks:
        return plan, Workload.assumed(plan, DEFAULT_SAMPLES)
    try:
        base_model, trusts = with_real_base(settings).base_model, settings.trust_remote_code
        hub.load_tokenizer(base_model, hub.load_config(base_model, trusts), trusts)
    except UserError as error:
        if settings.tasks:
            raise
        warn(
            f"Without the tokenizer, this plan takes {_BYTES_PER_TOKEN} bytes of a row for a token. The cause: {error}"
        )
        tokens = corpus.sizes(rows[:: len(rows) // 1000 + 1]).mean() / _BYTES_PER_TOKEN
        return plan, Workload.assumed(plan, len(rows), min(float(tokens), settings.max_seq_length))
    prepared = prepare(settings, corpus, plan.architecture, fitting_length(plan, corpus))
    prepared.warn_of_a_short_run()
    settings = settings.replace(max_seq_length=prepared.settings.max_seq_length, objective=prepared.settings.objective)
    workload = prepared.workload()
    return make_plan(plan.architecture, settings, plan.machine, prepared.longest, workload), workload
