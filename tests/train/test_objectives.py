"""A new objective needs no change anywhere else, and a step stays easy to follow."""

import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.contenders import plan_here
from benchmarks.stepping import RECIPE, open_backend
from common.dataset.conversation import Batch, TokenSequence
from common.dataset.packing import pack_sequences
from common.distributed.ranks import Ranks
from common.settings.recipes import resolve
from common.train import setup
from common.train.loop import TrainingLoop
from common.train.objectives import Objective

from ..forked_ranks import run_ranks
from ..helpers import ROOT, column, distance
from ..modeling.test_tree import random_tree, with_trained_adapter


class ClippedPolicyGradient(Objective):
    """Each token's advantage times its probability over the sampled one, with PPO's clipping."""

    def loss(self, tokens, batch):
        ratio, advantage = (tokens.log_probs - tokens.values("sampled")).exp(), tokens.values("advantage")
        return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).sum() / batch.trained_tokens


def sampled_sequences():
    """Some are the same, and some part at a trained token with advantages that cancel."""
    draw = np.random.default_rng(0)
    tree = [
        each.with_values(advantage=draw.normal(size=each.supervised_tokens), sampled=-6.5)
        for each in (*random_tree(0), *random_tree(0)[:2])
    ]
    answers = {sign: TokenSequence.answering([1, 2, 3], [4, 6 + sign]) for sign in (1, -1)}
    return tree + [each.with_values(advantage=sign, sampled=[-6.0, -7.0]) for sign, each in answers.items()]


def opened(twin, ranks=None, **flags):
    settings = resolve(RECIPE | {"max_grad_norm": 1e9}, {"base_model": str(twin), **flags})
    backend = open_backend(plan_here(settings, 400), ranks=ranks)
    torch.manual_seed(0)
    with_trained_adapter(backend.model)
    return backend


def plain_outcome(twin, **flags):
    """One sequence at a time, from whole logits, with the formula written out again."""
    backend, sequences, total = opened(twin, **flags), sampled_sequences(), 0.0
    for sequence in sequences:
        ids, targets = torch.as_tensor(sequence.input_ids).long(), sequence.targets
        log_probs = backend.model(ids[None]).logits[0].log_softmax(-1)[targets - 1, ids[targets]]
        advantage, sampled = (torch.as_tensor(sequence.values[name]) for name in ("advantage", "sampled"))
        ratio = (log_probs - sampled).exp()
        terms = advantage * torch.where(advantage > 0, ratio.clamp(max=1.2), ratio.clamp(min=0.8))
        total = total - terms.sum() / sum(each.supervised_tokens for each in sequences)
    total.backward()
    return total.item(), {name: parameter.grad for name, parameter in backend.engine.trained.items()}


def outcome(backend):
    gradients = {}

    def keep(*_):
        gradients.update({name: parameter.grad.clone() for name, parameter in backend.engine.trained.items()})

    backend.engine.optimizer.register_step_pre_hook(keep)
    return backend.train_step(Batch.of(sampled_sequences(), 1), ClippedPolicyGradient(), 0.0).loss, gradients


def assert_same(found, wanted):
    assert found[0] == pytest.approx(wanted[0], rel=1e-4) and distance(found[1], wanted[1]) < 1e-4


@pytest.mark.parametrize("trained", [{}, {"use_lora": False}], ids=["frozen head", "trained head"])
@pytest.mark.parametrize("layout", [{}, {"tile_tokens": 37}, {"packing": "none"}], ids=["tree", "tiles", "no tree"])
def test_a_per_token_objective_has_the_plain_references_gradients(twin, trained, layout):
    (pack,) = pack_sequences(sampled_sequences(), sys.maxsize)
    assert len(pack.token_labels) > len(pack.label_nodes) > len(set(pack.label_nodes))
    assert_same(outcome(opened(twin, **trained, **layout)), plain_outcome(twin, **trained))


def save_outcome_of_a_rank(twin):
    ranks = Ranks.from_environment()
    ranks.join(on_gpus=False)
    torch.save(outcome(opened(twin, ranks, gpus=2, sharding="ddp", tile_tokens=37)), f"outcome-{ranks.rank}.pt")
    ranks.leave()
    os._exit(0)


def test_so_it_has_on_two_ranks_in_tiles(twin, tmp_path):
    assert run_ranks(before=partial(save_outcome_of_a_rank, twin)) == [0, 0]
    for rank in range(2):
        assert_same(torch.load(tmp_path / f"outcome-{rank}.pt"), plain_outcome(twin))


class Focal(Objective):
    def loss(self, tokens, batch):
        return -((1 - tokens.log_probs.exp()) ** 200 * tokens.log_probs).sum() / batch.trained_tokens

    def metrics(self, tokens, batch):
        return {"cross_entropy": float(-tokens.log_probs.mean())}


def test_a_run_takes_a_new_objective_alike_in_torch_and_in_mlx(train, rows_file, tmp_path, monkeypatch):
    flags = ("--data", rows_file, "--max-steps", 1, "--lora-dropout", 0, "--report-to", "none")
    train(*flags, "--output-dir", "plain").succeeded()
    monkeypatch.setattr(setup, "CrossEntropy", Focal)
    for backend in ("transformers", "mlx"):
        train(*flags, "--backend", backend, "--output-dir", backend).succeeded()
        assert column(tmp_path / backend, "cross_entropy") == pytest.approx(
            column(tmp_path / "plain", "loss"), rel=1e-4
        )
    for name in ("loss", "grad_norm", "eval_loss"):
        in_torch, in_mlx, plain = (column(tmp_path / run, name) for run in ("transformers", "mlx", "plain"))
        assert in_torch == pytest.approx(in_mlx, rel=1e-4) and in_torch != pytest.approx(plain, rel=1e-2)


def test_a_step_passes_through_15_files_at_most(train, rows_file, monkeypatch):
    files, real = set(), TrainingLoop._train

    def traced(loop, step):
        sys.setprofile((lambda frame, *_: files.add(Path(frame.f_code.co_filename))) if step == 2 else None)
        real(loop, step)

    monkeypatch.setattr(TrainingLoop, "_train", traced)
    monkeypatch.setattr("common.modeling.kernels.onednn.is_faster", lambda _: False)  # it is, on some processors
    train("--data", rows_file, "--quantization", "none", "--batch-size", 2, "--grad-accum", 1, "--max-steps", 3)
    ours = sorted(path.name for path in files if path.is_relative_to(ROOT / "common"))
    assert "objectives.py" in ours and len(ours) <= 15, " ".join(ours)
