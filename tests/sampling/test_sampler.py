import random
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from benchmarks.contenders import plan_here
from benchmarks.sampling_checks import busy_answers, log_prob_errors, with_a_learned_adapter
from benchmarks.stepping import RECIPE, open_backend
from common.modeling.twins import twin_folder
from common.sampling import cached_pass, tree
from common.sampling.drafts import Drafts
from common.sampling.drawing import draw
from common.sampling.prefix_cache import PrefixCache
from common.sampling.sampler import Answer, Sampling
from common.sampling.stock import StockSampler
from common.sampling.text import AnswerText
from common.settings.recipes import resolve
from common.settings.registry import ZEN_MODELS

from ..small_models import make_model, make_tokenizer, save_twin

ONE_KEY_FOR_EACH_BASE = list({model.hf_id: key for key, model in ZEN_MODELS.items()}.values())


def backend_of(base, **flags):
    settings = resolve(RECIPE, {"base_model": str(base), "quantization": "none", "precision": "fp32", **flags})
    return with_a_learned_adapter(open_backend(plan_here(settings, 200)))


@pytest.fixture(scope="module")
def backend(twin):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZEN_TRAINER_DEVICE", "cpu")
        return backend_of(twin)


@pytest.fixture
def small_blocks(monkeypatch):
    """So that short prompts take several passes, and every kind of block."""
    monkeypatch.setitem(cached_pass._KEYS_WORTH_A_KERNEL, "cpu", 16)
    monkeypatch.setitem(tree._PROMPT_TOKENS_A_PASS, "cpu", 48)
    monkeypatch.setitem(cached_pass.QUERIES_PER_BLOCK, "cpu", 20)
    monkeypatch.setattr(cached_pass, "_LEAVES_A_BUNDLE", 3)


@pytest.mark.parametrize("key", ONE_KEY_FOR_EACH_BASE)
def test_log_probabilities_equal_a_plain_pass_under_eviction_and_with_requests_joining(key, small_blocks):
    backend = backend_of(twin_folder(key), quantization="4bit")
    assert isinstance(backend.sampler, tree.TreeSampler)
    answers = busy_answers(backend.sampler)
    assert max(log_prob_errors(backend, answers)) < 1e-4
    assert any(answer.cached_tokens for answer in answers)


@pytest.mark.parametrize(
    ("model_type", "changes", "kind"),
    [
        (
            "gemma3_text",
            {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
            tree.TreeSampler,
        ),
        ("gemma2", {}, StockSampler),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, StockSampler),
    ],
)
def test_sliding_windows_and_models_that_take_no_tree(model_type, changes, kind, small_blocks, tmp_path):
    base = save_twin(tmp_path / "base", make_model(model_type, **changes))
    (base / "generation_config.json").write_text('{"repetition_penalty": 3.0, "eos_token_id": 600}')
    backend = backend_of(base)
    assert isinstance(backend.sampler, kind)
    assert max(log_prob_errors(backend, busy_answers(backend.sampler))) < 1e-4


def test_mlx_gives_the_answers_of_torch(twin):
    from common.families import hub
    from common.train.mlx_backend import MlxBackend

    settings = resolve(RECIPE, {"base_model": str(twin), "quantization": "none", "precision": "fp32"})
    in_mlx = MlxBackend(plan_here(settings, 200), hub.load_config(str(twin), False))
    in_mlx.load_to_ask(None)
    ours, theirs = busy_answers(in_mlx.sampler), busy_answers(open_backend(plan_here(settings, 200)).sampler)
    assert [answer.tokens for answer in ours] == [answer.tokens for answer in theirs]
    assert max(log_prob_errors(in_mlx, ours)) < 1e-4 and any(answer.cached_tokens for answer in ours)


def test_an_answer_does_not_depend_on_its_batch(backend, small_blocks):
    together = busy_answers(backend.sampler)
    for answer in together:
        backend.sampler.forget()
        (alone,) = backend.sampler.sample([answer.prompt], answer.sampling)
        assert alone.tokens == answer.tokens and alone.log_probs == pytest.approx(answer.log_probs, abs=1e-4)


@pytest.mark.parametrize("key", ["qwen3-4b", "qwen35-4b"])
def test_a_prompt_is_computed_once_for_its_answers_and_for_the_next_turn(key):
    sampler, prompt = backend_of(twin_folder(key)).sampler, random.Random(0).choices(range(500), k=100)
    answers = [Answer(prompt, Sampling([], 5, temperature=1, seed=seed)) for seed in (0, 1, 2, 3, 3)]
    sampler.complete(answers)
    assert sampler.computed_tokens == 100 + 4 * 4 and len({tuple(answer.tokens) for answer in answers}) == 4
    (later,) = sampler.sample([prompt + answers[2].tokens + [1, 2, 3]], Sampling([], 1))
    assert (later.cached_tokens, sampler.computed_tokens) == (104, 116 + 4)
    (rewritten,) = sampler.sample([prompt[:-3] + [501] * 5], Sampling([], 1))  # as when a template drops <think>
    assert rewritten.cached_tokens == (97 if key == "qwen3-4b" else 83)


def test_drafts_save_passes_and_change_no_answer(backend, monkeypatch):
    sampler, passes = backend.sampler, []
    monkeypatch.setattr(sampler, "drafts", Drafts())
    monkeypatch.setattr(tree, "CachedPass", lambda *parts: passes.append(1) or cached_pass.CachedPass(*parts))

    def answers(seeds):
        sampler.resize(300)
        passes.clear()
        found = [Answer([5, 6, 7], Sampling([], 30, temperature=0.02, seed=seed)) for seed in seeds]
        sampler.complete(found)
        assert len(sampler._cache.take_slots(300)) == 300, "a draft kept a slot"
        return found

    with monkeypatch.context() as patch:
        patch.setattr(tree, "_MOST_DRAFTED", 0)
        plain = answers(range(6))
        for _ in range(20):
            answers([0])
    assert answers([0])[0].tokens == plain[0].tokens and len(passes) < 15
    drafted = answers(range(6))
    assert [each.tokens for each in drafted] == [each.tokens for each in plain]
    assert len({tuple(each.tokens) for each in plain}) > 1 and max(log_prob_errors(backend, drafted)) < 1e-3


def test_a_cancelled_answer_frees_its_place_and_a_full_cache_ends_an_answer(backend):
    sampler = backend.sampler
    sampler.resize(40)
    first, second = (Answer([token] * 30, Sampling([], 99)) for token in (1, 2))
    for answer in (first, second):
        sampler.submit(answer)
    for _ in range(4):
        sampler.step()
    assert first.tokens and not second.tokens
    first.cancel()
    while not second.stop_reason:
        sampler.step()
    assert (first.stop_reason, len(first.tokens), second.stop_reason, len(second.tokens)) == (
        "cancelled",
        3,
        "length",
        10,
    )
    with pytest.raises(ValueError, match="40"):
        sampler.submit(Answer([1] * 40, Sampling([], 1)))


def test_the_cache_loses_no_slot():
    cache, held, dice = PrefixCache(60), [], random.Random(0)
    for _ in range(2000):
        tokens = np.array(dice.choices(range(2), k=dice.randint(1, 12)))
        if held and dice.random() < 0.5:
            node = held.pop(dice.randrange(len(held)))
            for token in tokens.tolist()[1:]:
                if (slots := cache.take_slots(1)) is not None:
                    for each in node.upwards():
                        each.is_computed = True
                    node = cache.extend(node, token, 1, int(slots[0]))
            cache.release(node)
        elif node := cache.hold(tokens):
            assert np.concatenate([each.tokens for each in node.path()]).tolist() == tokens.tolist()
            held.append(node)
    for node in held:
        cache.release(node)
    assert sorted(cache.take_slots(60)) == list(range(60)) and not cache.root.children


@pytest.mark.parametrize("cuts", [{}, {"top_k": 5, "top_p": 0.8}, {"min_p": 0.2}])
def test_draws_follow_the_distribution_that_transformers_gives(cuts):
    logits = torch.full((700,), -20.0)
    logits[[3, 100, 255, 256, 300, 520, 699]] = torch.tensor([1.0, 0.5, 0.0, 0.8, -1.0, 0.3, -0.5])
    answers = [Answer([0], Sampling([], 1, temperature=0.7, seed=seed, **cuts)) for seed in range(3000)]
    drawn = draw(logits.expand(len(answers), -1), answers)
    kinds = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    wanted = LogitsProcessorList(kinds[name](value) for name, value in cuts.items())(None, logits[None] / 0.7).softmax(
        1
    )
    counts = Counter(token for token, _ in drawn)
    assert counts.keys() == set(torch.nonzero(wanted[0] > 1e-6).flatten().tolist())
    assert all(abs(count / len(answers) - wanted[0, token]) < 0.025 for token, count in counts.items())
    assert drawn[0][1] == pytest.approx(float((logits / 0.7).log_softmax(0)[drawn[0][0]]))


@pytest.mark.parametrize(
    ("fields", "token"),
    [({}, 0), ({"frequency_penalty": 0.3}, 1), ({"presence_penalty": 0.3}, 0), ({"presence_penalty": 0.6}, 1)]
    + [({"repetition_penalty": 2}, 2), ({"logit_bias": {2: 5}}, 2)],
)
def test_penalties(fields, token):
    answer = Answer([1], Sampling([], 9, **fields))
    answer.tokens += [0, 0]
    assert draw(torch.tensor([[2.0, 1.5, 1.2]]), [answer])[0][0] == token


@pytest.mark.parametrize(
    ("stops", "wanted"), [([], "Zürich 你好 END or ENDS."), (["ENDS", "x"], "Zürich 你好 END or ")]
)
def test_text_comes_in_whole_letters_and_without_its_stop_string(stops, wanted):
    tokenizer, pieces = make_tokenizer(), []
    text = AnswerText(tokenizer, stops)
    answer = Answer([0], Sampling([600], 99), lambda grown: pieces.append(text.grown(grown)))
    for token in [*tokenizer.encode("Zürich 你好 END or ENDS."), 600]:
        answer.add(token, 0.0)
    assert "".join(pieces) == wanted and len(list(filter(None, pieces))) > 5
