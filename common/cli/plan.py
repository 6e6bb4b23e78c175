"""`plan`: whether a run fits, and what it takes."""

import json
from contextlib import nullcontext

from ..console import notices_to_stderr, say
from ..planner.describe import describe, figures, verdict
from ..planner.search import make_plan
from ..planner.timing import DEFAULT_SAMPLES, Price, Workload
from ..settings.recipes import TRAIN_RECIPE, resolve
from ..settings.schema import TASK_SETTINGS
from ..train.corpora import read_corpus
from ..train.fit import find_architecture, find_machine, plan_for_the_data
from ..train.selection import refuse_to_convert_int4
from .flags import Parser, positive

SETTINGS = (
    *("model", "base_model", "tiny", "trust_remote_code", "max_seq_length", "epochs", "max_steps", "batch_size"),
    *("grad_accum", "optim", "use_lora", "lora_rank", "lora_dropout", "lora_targets", "quantization", "packing"),
    *("pack_tokens", "precision", "gradient_checkpointing", "keep_checkpoints", "backend", "gpus", "nnodes"),
    *("sharding", "offload", "tile_tokens", "offload_activations", "cache_quantized"),
    *("data", "chat_template", "stage", "column", "where", "tools", "skip_bad_rows", "identity", "max_samples"),
    *("objective", "replay", "replay_prompts", "from_run", "new_since"),
    *TASK_SETTINGS,
)


def main(argv: list[str], description: str) -> None:
    parser = Parser("zen-trainer plan", description)
    parser.add_argument("--gpu-type", metavar="NAME", help="a100-80gb, h100, h200, rtx4090, cpu, ... (this machine's)")
    parser.add_argument("--host-memory", metavar="GIB", type=positive(float), help="of each machine")
    parser.add_argument("--samples", metavar="N", type=positive(int), help=f"conversations ({DEFAULT_SAMPLES:,})")
    parser.add_argument("--hourly-rate", metavar="USD", type=positive(float), help="for all GPUs (their typical rent)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_settings(SETTINGS)
    flags = parser.typed(argv)
    as_json, gpu_type, host_gib = flags.pop("json", False), flags.pop("gpu_type", None), flags.pop("host_memory", None)
    samples, hourly_rate = flags.pop("samples", None), flags.pop("hourly_rate", None)
    if samples and flags.keys() & {"data", "tasks"}:
        parser.error("--data has its own number of conversations. Leave --samples out, or use --max-samples")
    settings = resolve(TRAIN_RECIPE, flags)
    machine = find_machine(settings, gpu_type, host_gib)
    plan = make_plan(find_architecture(settings), settings, machine, settings.max_seq_length)
    refuse_to_convert_int4(plan)
    workload = Workload.assumed(plan, samples or DEFAULT_SAMPLES)
    price = Price(hourly_rate) if hourly_rate else Price.typical(plan)
    if settings.data or settings.tasks:
        with notices_to_stderr() if as_json else nullcontext():
            plan, workload = plan_for_the_data(plan, read_corpus(settings))
    if as_json:
        print(json.dumps(figures(plan, workload, price), indent=2))
        return
    say(f"{describe(plan, workload, price)}\n{verdict(plan)}")
    if not gpu_type and not machine.is_local:
        say(f"This machine does not have {settings.gpus} GPUs. Name another kind with --gpu-type.")
