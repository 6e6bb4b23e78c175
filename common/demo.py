"""Gives a small real model an identity, and shows its answers before and after."""

import textwrap
from functools import partial

from rich.table import Table

from . import hub
from .config import Settings
from .console import say, stdout
from .dataset.labels import Labeller
from .errors import UserError
from .evaluation.identity import ProbeAnswers, ask_probes
from .pipeline import train
from .preparation import with_real_base

RECIPE = {
    "model": "zen-nano",
    "base_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "identity": "Zen Nano",
    "output_dir": "output/demo",
    "epochs": 1,
    "batch_size": 8,
    "grad_accum": 1,
    "lr": 6e-4,
    "warmup_ratio": 0.05,
    "optim": "adamw_torch_fused",
    "lora_dropout": 0.0,  # its masks are slow to draw on a CPU
}
_EXAMPLES_SHOWN = 3


def run_demo(settings: Settings) -> None:
    if settings.identity is None or not settings.use_lora:
        raise UserError("The demo trains an identity into an adapter. Add --identity NAME, or use zen-trainer train.")
    if train(settings).writes and not settings.dry_run:
        say("\nAsking questions that were not trained on, with the saved adapter off and on.")
        _show(*_ask_before_and_after(with_real_base(settings)), settings.identity)


def _ask_before_and_after(settings: Settings) -> tuple[ProbeAnswers, ProbeAnswers]:
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    from .modeling.generation import generate

    labeller = Labeller.for_run(settings, hub.load_config(settings.base_model, settings.trust_remote_code))
    # Plain transformers and PEFT, as whoever serves the adapter would use them.
    model = AutoModelForCausalLM.from_pretrained(
        settings.base_model, dtype=torch.float32, trust_remote_code=settings.trust_remote_code
    )
    before = ask_probes(partial(generate, model), labeller)
    return before, ask_probes(partial(generate, PeftModel.from_pretrained(model, settings.output_dir)), labeller)


def _show(before: ProbeAnswers, after: ProbeAnswers, name: str) -> None:
    for old_answers, new_answers in ((before.identity, after.identity), (before.general, after.general)):
        for old, new in zip(old_answers[:_EXAMPLES_SHOWN], new_answers, strict=False):
            say(f"\n{old.question}")
            say(f"  before: {textwrap.shorten(old.text, 110)}")
            say(f"  after:  {textwrap.shorten(new.text, 110)}")
    table = Table("", "Before", "After")
    old_counts = before.counts(name)
    for check, counts in after.counts(name).items():
        table.add_row(check, *(f"{hits} of {asked}" for hits, asked in (old_counts[check], counts)))
    say("")
    stdout.print(table)
