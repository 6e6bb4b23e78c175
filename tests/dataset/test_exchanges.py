"""Logs of an API's requests and responses."""

import pytest

from ..helpers import record_of, write_rows
from .logs import ANSWER, ANSWERED, ASKED, ITEMS, QUESTION
from .reading import STORY, noted, read, read_kept, stories


def completion(messages, text, finish_reason="stop"):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return {"request": {"messages": messages}, "response": {"choices": [choice]}}


def test_anthropic_blocks_are_read_alike_in_an_exchange_and_in_a_row(tmp_path):
    asked = {"role": "user", "content": [{"type": "image", "source": {}}, {"type": "text", "text": QUESTION}]}
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "attic"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    sealed = {"type": "redacted_thinking", "data": "sealed"}
    answer = {"role": "assistant", "content": [sealed, search, found, {"type": "text", "text": ANSWER}]}
    exchange = {"request": {"messages": [asked]}, "response": answer | {"type": "message", "stop_reason": "end_turn"}}
    ((prompt, *_, last),) = stories(read(write_rows(tmp_path / "log.jsonl", [exchange])))
    assert "[image]" in prompt[1] and last == STORY[3]
    row = {"messages": [ASKED, answer | {"content": [sealed, answer["content"][-1]]}]}
    assert stories(read(write_rows(tmp_path / "rows.jsonl", [row]))) == [[STORY[0], STORY[3]]]


@pytest.mark.parametrize(
    "cut_off",
    [
        completion([ASKED], "A la", "length"),
        {
            "request": {"messages": [ASKED]},
            "response": {"role": "assistant", "content": "A la", "stop_reason": "max_tokens"},
        },
        {"request": {"input": "Go"}, "response": {"status": "incomplete", "output": ITEMS[-1:]}},
        {
            "request": {"contents": [{"role": "user", "parts": [{"text": "Go"}]}]},
            "response": {"candidates": [{"content": {"parts": [{"text": "A la"}]}, "finishReason": "MAX_TOKENS"}]},
        },
    ],
)
def test_an_answer_that_was_cut_off_is_not_trained(cut_off, tmp_path):
    corpus = read(write_rows(tmp_path / "log.jsonl", [cut_off, completion([ASKED], ANSWER)]))
    assert stories(corpus) == [[STORY[0], STORY[3]]] and noted(corpus, "cut off") == 1


def test_a_previous_response_is_the_context(tmp_path):
    first = {"request": {"input": QUESTION}, "response": {"id": "r1", "output": ITEMS[1:3]}}
    second = {
        "request": {"previous_response_id": "r1", "input": ITEMS[3:4]},
        "response": {"id": "r2", "output": ITEMS[4:]},
    }
    orphan = {
        "request": {"previous_response_id": "gone", "input": "And?"},
        "response": {"id": "r3", "output": ITEMS[4:]},
    }
    corpus = read(write_rows(tmp_path / "log.jsonl", [second, orphan, first]))
    assert stories(corpus) == [STORY] and noted(corpus, "cannot be read") == 1


def test_a_sessions_exchanges_stay_on_one_side(train, tmp_path):
    exchanges = []
    for session in range(20):
        history = [{"role": "user", "content": f"Task {session}"}]
        for _ in range(3):
            exchanges.append(completion(history, ANSWER))
            history = [*history, ANSWERED, ASKED]
    train("--data", write_rows(tmp_path / "log.jsonl", exchanges), "--val-split", 0.2, "--max-steps", 1).succeeded()
    kept = read_kept(tmp_path / "run")
    trained, held = (
        {kept.conversation(item)["messages"][0]["content"] for item in kept.own_splits[split]}
        for split in ("train", "validation")
    )
    assert record_of(tmp_path / "run")["data"]["validation"] == len(held) == 4 and not held & trained
