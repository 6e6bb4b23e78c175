"""A folder for mlx-lm, made by its own converter."""

import contextlib
import io
import json
from pathlib import Path
from typing import Any

import torch

from ..console import say
from ..errors import BackendRefusal, TrainingError, UserError, first_line
from ..evaluation.drift import drift
from ..families import hub
from ..inference.result import Result
from ..modeling.device import DTYPES
from .merged import FILES_CHECKED, check_files, precision_of, write_model
from .options import Findings, Options
from .verification import Reference, prompt_by


def write(result: Result, options: Options, folder: Path, scratch: Path, findings: Findings) -> None:
    """Writes mlx-lm's folder, and verifies it there."""
    from mlx_lm import convert

    from ..modeling.mlx.loading import check_architecture, compile_only_on_metal, rotary_fields

    try:
        check_architecture(hub.read_config(result.model_path("base")))
    except BackendRefusal as refusal:
        raise UserError(f"Cannot export to MLX: {refusal.reason}. Use --format merged.") from refusal
    compile_only_on_metal()
    write_model(result, options, scratch, copies=2)
    fields = hub.read_config(str(scratch))
    fields |= rotary_fields(fields) | {"eos_token_id": result.stop_ids}
    (scratch / "config.json").write_text(json.dumps(fields))

    say("Converting with mlx-lm.")
    precision, trusts = precision_of(result, options), result.settings.trust_remote_code
    rounding = {"quantize": True, "q_bits": int(options.quantize[0])} if options.quantize else {}
    folder.rmdir()  # the converter insists on making it
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            dtype = str(DTYPES[precision]).removeprefix("torch.")
            convert(str(scratch), str(folder), dtype=dtype, trust_remote_code=trusts, **rounding)
    except (ValueError, TypeError, KeyError) as error:
        raise TrainingError(f"mlx-lm cannot convert this model ({first_line(error)}). Nothing was written.") from error

    reference = Reference(result, options, findings)
    model, tokenizer = _load(folder, trusts)
    reference.check_prompts("mlx-lm", lambda sample: prompt_by(tokenizer, sample))
    reference.check_stops("mlx-lm", tokenizer.eos_token_ids.__contains__)
    if reference.precision is None:
        check_files(result, options, scratch)
        reference.say_checked_instead("mlx-lm", f"it opens there with the run's prompts and stops; {FILES_CHECKED}")
    elif options.quantize:
        # Rounding could hide a wrong conversion, so the model is first compared as it was before that.
        reference.check_logits("mlx-lm", _logits(_load(scratch, trusts)[0], reference), precision == "fp32")
        reference.check_quantized("mlx-lm", drift(reference.logits, _logits(model, reference)), options)
    else:
        reference.check_logits("mlx-lm", _logits(model, reference), precision == "fp32")


def _load(folder: Path, trusts: bool) -> tuple[Any, Any]:
    from mlx_lm import load

    return load(str(folder), {"trust_remote_code": trusts}, lazy=True, trust_remote_code=trusts)


def _logits(model: Any, reference: Reference) -> list[torch.Tensor]:
    from ..modeling.mlx.log_probs import answer_logits

    return [torch.from_numpy(answer_logits(model, sample.prompt, sample.answer)) for sample in reference.samples]
