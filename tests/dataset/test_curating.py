"""What a row asks for is honoured, what nothing reads is named, and what cannot fit is dropped at little cost."""

import json
import random
import tempfile
from collections import Counter

import pytest

from common.dataset.chat.labels import EMPTY_PROMPTS, TOOL_MARKERS, TURNS_TOO_LONG
from common.dataset.chat.template import Encoder
from common.dataset.read import index

from ..helpers import chat, numbered_rows, trained_spans, write_rows
from ..small_models import make_tokenizer
from .logs import AS_ROW, ASKED, CALL
from .reading import QWEN3, read, stories


@pytest.fixture
def trained(check, tmp_path):
    def texts(rows, *flags):
        sequences, tokenizer = (
            check(write_rows(tmp_path / "r.jsonl", rows), *flags, "--dump").sequences,
            make_tokenizer(),
        )
        spans = (span for each in sequences for span in trained_spans(tokenizer, each["input_ids"], each["labels"]))
        return [text.removesuffix("<|im_end|>") for _, text in spans]

    return texts


def test_flags_on_turns_and_labels_on_rows(trained):
    flags = [{name: False} for name in ("loss", "train", "training", "trainable")] + [{"loss_mask": 0}, {"weight": "0"}]
    rows = [chat("Ask", "Wrong", "Again", "Right") for _ in flags]
    for row, flag in zip(rows, flags, strict=True):
        row["messages"][1] |= flag
        row["messages"][3]["weight"] = "1"
    rows += [chat("Ask", "Wrong", label=False), {"prompt": "Ask", "completion": "Right", "label": True}]
    assert trained(rows) == ["Right"] * 7


def test_templated_text_a_lone_closing_tag_and_numbers_in_where(trained):
    templated = {"text": "<|im_start|>user\nAsk<|im_end|>\n<|im_start|>assistant\nRight<|im_end|>\n"}
    assert trained([templated, chat("Ask", "Hmm.\n</think>\nRight")], "--stage", "instruct") == ["Right"] * 2
    rows = [chat("Ask", str(reward), reward=reward) for reward in (1, 1.0, True, 0.5, 10)]
    assert trained(rows, "--where", "reward=1") == ["1", "1.0", "True"]


def test_results_follow_the_order_of_their_calls(tmp_path):
    calls = {"role": "assistant", "tool_calls": [CALL | {"id": "a"}, CALL | {"id": "b"}]}
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "ba"]
    (story,) = stories(read(write_rows(tmp_path / "r.jsonl", [{"messages": [ASKED, calls, *results]}])))
    assert story[2:] == [("tool", "a"), ("tool", "b")]


def test_what_nothing_reads_is_named_or_counted(check, tmp_path):
    rows = [{"question": "Ask", "answer": "5", "solution": "Halve it"}, chat("", "Hi"), chat("</tool_response>", "Hi")]
    rows[1]["messages"][1]["mood"] = "calm"
    outcome = check(write_rows(tmp_path / "r.jsonl", rows), *QWEN3, "--json")
    assert outcome.figures["unread_columns"] == ["messages[].mood", "solution"] and "answer=solution" in outcome.err
    assert outcome.figures["notes"] == {EMPTY_PROMPTS: 1, TOOL_MARKERS: 1}
    (tmp_path / "r.csv").write_text("question,answer,\nAsk,Yes, and more\n")
    check("r.csv").refused("line 2", "under no name")


def test_copies_are_dropped_or_kept_on_one_side(tmp_path):
    draw = random.Random(0)
    texts = [" ".join(str(draw.random()) for _ in range(100)) for _ in range(3)]
    other_ids = json.loads(json.dumps(AS_ROW).replace("c1", "c2"))
    rows = [AS_ROW, other_ids, *(chat("Ask", text + end) for text in texts for end in ("", " more"))]
    path = write_rows(tmp_path / "r.jsonl", rows)
    assert [len(stories(read(path, dedup=dedup))) for dedup in (None, "exact", "near")] == [8, 7, 4]
    assert len(set(read(path).digests[:2])) == 1


def test_weights_are_shares_of_an_epoch(check, tmp_path):
    paths = [
        write_rows(tmp_path / f"{n}.jsonl", numbered_rows(100)[span])
        for n, span in enumerate([slice(90), slice(90, 100)])
    ]
    corpus = read(*paths, data_weight=[1, 3])
    times = Counter(corpus.weighted(corpus.splits["train"]).tolist())
    assert sorted(times[item] for item in range(90, 100)) == [7] * 5 + [8] * 5 and times.total() == 100
    check(*paths, "--data-weight", 1).refused("--data-weight")


def test_what_cannot_fit_is_dropped_unread(check, tmp_path, monkeypatch):
    sizes, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, text: sizes.append(len(text)) or encode(self, text))
    rows = [chat("Ask", "Hi", "More", "word " * 10**6, "Again", "Hi"), chat(*["Ask", "Hi"] * 2001)]
    figures = check(write_rows(tmp_path / "r.jsonl", rows), "--json").figures
    assert figures["dropped"] == {"more than 2,000 turns": 1} and figures["notes"] == {TURNS_TOO_LONG: 2}
    assert sum(sizes) < 10**6


@pytest.mark.parametrize("field", ["arguments", "result"])
def test_nesting_inside_a_string_or_a_result_is_refused(field, check, tmp_path):
    deep = '{"a":' * 500 + "1" + "}" * 500
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": deep if field == "arguments" else {}}]}
    row = {"messages": [ASKED, call, {"role": "tool", "content": json.loads(deep) if field == "result" else ""}]}
    check(write_rows(tmp_path / "r.jsonl", [row])).refused("line 1", "nested")


def test_an_index_leaves_no_copy_and_mends_itself(rows_file, tmp_path, monkeypatch, capsys):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    corpus = read(rows_file)
    assert not list((tmp_path / "temporary").iterdir())
    monkeypatch.setattr(index, "CACHED_FROM_BYTES", 0)
    for part in ("records", "entries", "summary.json"):
        read(rows_file)
        (path,) = tmp_path.glob(f"cache/indexes/*/*/{part}")
        path.write_bytes(path.read_bytes()[:50])
        assert stories(read(rows_file)) == stories(corpus) and "damaged" in capsys.readouterr().err


def test_only_the_tries_that_are_trained_count_for_their_tasks(check, tmp_path):
    for split in ("train", "validation"):
        rows = [chat(split, str(reward)) | {"reward": reward, "task_digest": f"{split}{reward}"} for reward in (0, 1)]
        cut_off = chat(split, "It began") | {"reward": 1, "task_digest": "cut off"}
        cut_off["messages"][-1]["weight"] = 0
        write_rows(tmp_path / "tries" / split / "rows.jsonl", [*rows, cut_off])
    assert read("tries", where=["reward=1"]).summary.tried_tasks == ["train1"]
    check("tries", "--where", "reward=2").refused("No row for training has what --where asks for.")
