"""A result as a 1-bit delta from its base (BitDelta, arXiv 2402.10193)."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel

from ..console import say
from ..dataset.conversation import TokenSequence
from ..dataset.packing import Pack, Piece, pack_sequences
from ..errors import TrainingError, UserError
from ..evaluation.drift import divergence, drift, with_the_rest
from ..inference.held_out import Rows, data_of
from ..inference.loading import LoadedModels, LoadOptions
from ..inference.result import Result
from ..modeling.attention import tree_attention
from ..modeling.delta import FILE, Delta
from ..modeling.device import input_device
from ..modeling.log_probs import tree_hidden_states, with_head
from ..modeling.lora import WEIGHTS_FILE
from ..modeling.quantization import Codec, QuantizedLinear
from ..modeling.skeleton import fused_experts, projections
from ..modeling.weight_mapping import MappedWeights
from ..sampling.sampler import Sampling
from ..settings.paths import bundled_file
from .merged import save_tokenizer
from .options import Findings, Options
from .verification import ROUNDED_DRIFT, Mismatch, Reference

_STEPS = 24
_TOKENS_A_STEP, _ROWS_A_STEP, _JUDGING_STEPS = 384, 16, 3
_LIKELIEST, _RATE = 64, 0.1


def write(result: Result, options: Options, folder: Path, scratch: Path, findings: Findings) -> None:
    """Writes the delta into `folder`, and verifies it from its file."""
    settings = result.settings
    ratio = options.bitdelta_ratio or (settings.bitdelta_ratio if settings.use_bitdelta else 1.0)
    say(f"Taking the signs of the difference from the base, at ratio {ratio:g}.")
    delta = _compress(result, ratio)
    reference = Reference(result, options, findings)
    models = LoadedModels(result, LoadOptions("transformers", "none", reference.precision))
    steps = _STEPS if options.distill_steps is None else options.distill_steps
    if steps and reference.precision:
        distill(result, delta, models, steps, findings)
    delta.save(folder / FILE)
    save_tokenizer(result, folder)
    _report_sizes(result, delta, folder / FILE, findings)

    saved = Delta.load(folder / FILE)
    if reference.precision is None:
        checked = "the file matches its checksum. Its scales are the mean changes, not distilled"
        return reference.say_checked_instead("Zen Trainer", checked)
    measured = drift(reference.logits, reference.logits_of(models.on_base(result.base_files.changed_by(saved.applied))))
    of_the_base = drift(reference.logits, reference.logits_of(models["base"]))
    models.release()
    allowed = options.max_drift or max(of_the_base, ROUNDED_DRIFT)
    if not measured <= allowed:
        raise Mismatch(
            f"the delta drifts by {measured:.2g} nats a token and the bare base by {of_the_base:.2g}, and "
            f"{allowed:.2g} are allowed. Raise --bitdelta-ratio"
        )
    return findings.add(
        f"Verified from its file: it drifts from the run by {measured:.2g} nats a token, "
        f"and the bare base by {of_the_base:.2g}.",
        drift=measured,
        drift_of_the_base=of_the_base,
    )


def _compress(result: Result, ratio: float) -> Delta:
    base, tuned, skeleton = result.base_files, result.tuned_files(), result.skeleton
    linear = {f"{path}.weight" for path in projections(skeleton)}
    linear.update(f"{path}.{name}" for path in fused_experts(skeleton) for name in ("gate_up_proj", "down_proj"))
    delta = Delta(base.fingerprint(), ratio, {})
    for name, place in MappedWeights(base, skeleton).places().items():
        if (difference := tuned.read(name).float() - base.read(name).float()).any():
            (delta.add_matrix if place.name in linear else delta.add_whole)(name, difference)
    if not delta.tensors:
        raise TrainingError(f"{result.folder} does not differ from its base, so there is no delta.")
    return delta


def _report_sizes(result: Result, delta: Delta, path: Path, findings: Findings) -> None:
    shapes, size = result.base_files.shapes(), path.stat().st_size
    in_bf16 = sum(2 * math.prod(shapes[name]) for name in delta.matrices)
    whole = sum(tensor.nbytes for key, tensor in delta.tensors.items() if key.endswith((":difference", ":rows")))
    findings.add(
        f"At ratio {delta.ratio:g} the delta is {decimal(size)}. "
        f"Its linear layers take {decimal(size - whole)}, {in_bf16 / (size - whole):.1f} times less than in bf16; "
        f"embeddings, norms and the rest take {decimal(whole)}.",
        ratio=delta.ratio,
        bytes=size,
        linear_compression=in_bf16 / (size - whole),
    )
    own = (result.folder / WEIGHTS_FILE).stat().st_size if result.kind == "adapter" else size
    if own < size:
        findings.add(f"The LoRA adapter is the smaller file, at {decimal(own)}, and it is exact.", True)


class _Lesson(NamedTuple):
    piece: Piece
    tokens: Tensor  # the teacher's likeliest at each trained place
    log_probabilities: Tensor


def distill(result: Result, delta: Delta, models: LoadedModels, steps: int, findings: Findings) -> None:
    """Trains a delta's scales, and nothing else, so that base plus delta gives the tuned model's logits."""
    places, paths = MappedWeights(result.base_files, result.skeleton).places(), projections(result.skeleton)
    layers = {name: path for name in delta.matrices if (path := places[name].name.removesuffix(".weight")) in paths}
    if not layers:
        return findings.add("Only routed experts changed, and their scales are not distilled.")
    teacher: Any = models["tuned"]
    as_tree = teacher.checked_plan().layout.packing == "tree"
    sequences = _calibration(result, teacher, (steps + _JUDGING_STEPS) * _ROWS_A_STEP, findings)
    pieces: list[Any] = list(islice(_pieces(sequences) if as_tree else sequences, steps + _JUDGING_STEPS))
    say(f"Distilling {len(layers):,} scales against the tuned model's logits, for {steps} steps.")
    lessons = [teacher.engine.infer(partial(_lesson, piece=piece)) for piece in pieces]
    del teacher

    # The student's own matrices stay the base's. Its signs are multiplied apart, so that their scales get gradients.
    rest = result.base_files.changed_by(lambda name, base: base if name in layers else delta.applied(name, base))
    student: Any = models.on_base(rest)
    checkpoints = student.checked_plan().layout.gradient_checkpointing
    shapes, scaled = result.base_files.shapes(), {}
    for name, path in layers.items():
        layer, signs = student.model.get_submodule(path), delta.signs(name, shapes[name])[0]
        scaled[name] = _ScaledSigns(
            signs.T if hasattr(layer, "nf") else signs, delta.tensors[f"{name}:scale"], layer.weight
        )
        layer.register_forward_hook(scaled[name].add_to_output)

    def judged() -> float:
        student.model.eval()
        return sum(float(student.engine.infer(partial(_loss, each))) for each in judging) / len(judging)

    judging, taught = lessons[-_JUDGING_STEPS:], lessons[:-_JUDGING_STEPS] or lessons
    before, optimizer = judged(), torch.optim.Adam([each.log_factor for each in scaled.values()], _RATE)
    student.model.train(checkpoints)
    for step, lesson in zip(range(steps), cycle(taught)):
        optimizer.param_groups[0]["lr"] = _RATE * (1 + math.cos(math.pi * step / steps)) / 2
        with tree_attention(student.model) if as_tree else torch.enable_grad():
            student.engine.backward(partial(_loss, lesson), is_last=True)
        optimizer.step()
        optimizer.zero_grad()
    if not (after := judged()) < before:
        return findings.add(f"Distilling did not lower the drift of {before:.2g}, so the scales stay the mean changes.")
    delta.tensors |= {f"{name}:scale": each.scale.detach().cpu() for name, each in scaled.items()}
    return findings.add(
        f"Distilling the scales lowered the drift on rows kept apart from {before:.2g} to {after:.2g} nats a token."
    )


class _Signs(Codec):
    def unpack(self, packed: Tensor) -> Tensor:
        return packed.to(self.dtype)


class _ScaledSigns:
    def __init__(self, signs: Tensor, first_scale: Tensor, like: Tensor) -> None:
        self._product = QuantizedLinear(_Signs(tuple(signs.shape), like.dtype), None, False)
        self._product.weight = nn.Parameter(signs.contiguous().to(like.device), requires_grad=False)
        self._first_scale = first_scale.to(like.device)
        self.log_factor = nn.Parameter(torch.zeros_like(self._first_scale))

    @property
    def scale(self) -> Tensor:
        return self._first_scale * self.log_factor.exp()

    def add_to_output(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return torch.addcmul(output, self._product(inputs[0]), self.scale[0].to(output.dtype))


def _calibration(result: Result, teacher: Any, limit: int, findings: Findings) -> list[TokenSequence]:
    """Training rows, so that held-out ones can still judge the delta."""
    try:
        if not result.knows_its_paths and result.settings.data:
            raise UserError("This delta does not say where its data is.")
        return Rows.of(data_of(result), ["train"], "", limit).sequences
    except UserError as error:
        findings.add("The run's data is not at hand, so the scales are distilled on general prompts.", is_worrying=True)
        say(str(error))
    labeller = result.labeller
    texts = bundled_file("general_prompts.txt").read_text(encoding="utf-8").splitlines()[:limit]
    prompts = [
        labeller.prompt_ids([{"role": "user", "content": text}]) if result.is_chat_model else labeller.text_ids(text)
        for text in texts
    ]
    answers = teacher.sampler.sample(prompts, Sampling(result.stop_ids, 16))
    teacher.sampler.forget()
    return [TokenSequence.answering(answer.prompt, answer.tokens) for answer in answers]


def _pieces(sequences: Sequence[TokenSequence]) -> Iterator[Pack]:
    """Packs of rows as they come, so that each step sees all kinds."""
    rows: list[TokenSequence] = []
    for number, sequence in enumerate(sequences, 1):
        rows.append(sequence)
        pack = pack_sequences(rows, 2**62)[0]
        is_full = len(pack) >= _TOKENS_A_STEP and (len(rows) >= 4 or len(pack) >= 2 * _TOKENS_A_STEP)
        if is_full or len(rows) == _ROWS_A_STEP or number == len(sequences):
            yield pack
            rows = []


def _log_probabilities(model: PreTrainedModel, piece: Piece) -> Tensor:
    on_device = partial(torch.as_tensor, device=input_device(model))
    if isinstance(piece, Pack):
        with tree_attention(model):
            logits = with_head(model, tree_hidden_states(model, piece)[on_device(np.unique(piece.label_nodes))], linear)
    else:
        logits = model(input_ids=on_device(piece.input_ids[None, :-1]).long(), use_cache=False).logits[0]
        logits = logits[on_device(piece.trained[1:])]
    return logits.float().log_softmax(dim=-1)


def _lesson(model: PreTrainedModel, piece: Piece) -> _Lesson:
    likeliest = _log_probabilities(model, piece).topk(_LIKELIEST)
    return _Lesson(piece, likeliest.indices, with_the_rest(likeliest.values))


def _loss(lesson: _Lesson, model: PreTrainedModel) -> Tensor:
    own = _log_probabilities(model, lesson.piece).gather(1, lesson.tokens)
    return divergence(lesson.log_probabilities, with_the_rest(own)).mean()
