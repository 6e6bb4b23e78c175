"""One conversation gives the same tokens in every shape and container, and a bad row is never silent."""

import csv
import gzip
import io
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from common.dataset.read import files as readers

from ..helpers import chat, numbered_rows, read_lines, trained_spans, trl_template, write_rows
from ..small_models import make_tokenizer

QWEN3 = ("--chat-template", trl_template("qwen3"))
WORDS = [
    "00000",
    "1.10",
    "NA",
    "null",
    "a,b",
    "x;y",
    'say "hi"',
    "tab\there",
    "two\nlines",
    "é漢😀",
    "a\u2028b",
    "{{x}}",
]


def words(draw):
    return " ".join(draw.choices(WORDS, k=draw.randint(1, 4)))


def agent_shapes(seed):
    draw = random.Random(seed)
    system, question, thought, result, answer = (words(draw) for _ in range(5))
    arguments = {"q": words(draw), "n": draw.choice([1, "1", [1.5], {"deep": True}])}
    function = {"name": "find", "description": "Finds", "parameters": {"type": "object"}}
    call = {"name": "find", "arguments": arguments}

    def openai(written, **content):
        calls = [{"id": "c1", "type": "function", "function": {"name": "find", "arguments": written}}]
        messages = [
            {"role": "system", "content": system},
            {"role": "user", "content": question},
            {"role": "assistant", "tool_calls": calls, **content},
            {"role": "tool", "tool_call_id": "c1", "content": result},
            {"role": "assistant", "content": answer},
        ]
        return {"messages": messages, "tools": [{"type": "function", "function": function}]}

    def parts(role, *pairs):
        return {"role": role, "content": [{"type": kind, "value": value} for kind, value in pairs]}

    anthropic = [
        {"role": "user", "content": [{"type": "text", "text": question}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": thought},
                {"type": "tool_use", "id": "t", "name": "find", "input": arguments},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": result}]}],
        },
        {"role": "assistant", "content": answer},
    ]
    typed = [
        parts("system", ("text", system)),
        parts("user", ("text", question)),
        parts("assistant", ("reasoning", thought), ("tool_call", json.dumps(call))),
        parts("tool", ("text", result)),
        parts("assistant", ("text", answer)),
    ]
    sharegpt = [
        ("human", question),
        ("function_call", f"<think>{thought}</think>{json.dumps(call)}"),
        ("observation", result),
        ("gpt", answer),
    ]
    return [
        openai(arguments, reasoning_content=thought),
        openai(json.dumps(arguments), reasoning=thought, content=None),
        openai(json.dumps(json.dumps(arguments)), thinking=thought, content=""),
        openai(arguments, content=f"<think>\n{thought}\n</think>\n\n"),
        {
            "system": system,
            "messages": anthropic,
            "tools": [{"name": "find", "description": "Finds", "input_schema": {"type": "object"}}],
        },
        {"messages": typed, "tools": [function]},
        {
            "system": system,
            "conversations": [{"from": r, "value": v} for r, v in sharegpt],
            "tools": json.dumps([function]),
        },
    ]


def tokens_of(outcome):
    return [(row["input_ids"], row["labels"]) for row in outcome.sequences]


@pytest.mark.parametrize("seed", range(5))
def test_every_shape_of_an_agent_trace(check, tmp_path, seed):
    dumps = [
        tokens_of(check(write_rows(tmp_path / "row.jsonl", [row]), *QWEN3, "--dump")) for row in agent_shapes(seed)
    ]
    assert all(dump == dumps[0] for dump in dumps)
    trained = [text for ids, labels in dumps[0] for _, text in trained_spans(make_tokenizer(), ids, labels)]
    assert len(trained) == 2 and "<think>" in trained[0] and '"name": "find"' in trained[0]


@pytest.mark.parametrize("seed", range(5))
def test_every_shape_of_a_pair(check, tmp_path, seed):
    draw = random.Random(seed)
    task, detail, answer = (words(draw) for _ in range(3))
    question = f"{task}\n\n{detail}"
    asked, answered = chat(question, answer)["messages"]
    rows = [
        chat(question, answer),
        [asked, answered],
        {"instruction": task, "input": detail, "output": answer, "history": [], "system": ""},
        {"Instruction": question, "Input": None, "OUTPUT": answer, "text": "redundant"},
        {"prompt": question, "completion": answer},
        {"prompt": [asked], "completion": [answered]},
        {"question": question, "answer": answer},
        {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]},
        {"ask": question, "reply": answer},
    ]
    dump = tokens_of(
        check(write_rows(tmp_path / "rows.jsonl", rows), "--column", "prompt=ask", "--column", "output=reply", "--dump")
    )
    assert dump == [dump[0]] * len(rows)
    assert trained_spans(make_tokenizer(), *dump[0])[0][1] == answer + "<|im_end|>"


def test_history_and_weights(check, tmp_path):
    weighted = chat("A?", "a", "B?", "b")
    weighted["messages"][1]["weight"] = 0
    rows = [
        chat("A?", "a", "B?", "b"),
        {"instruction": "B?", "output": "b", "history": [["A?", "a"]]},
        weighted,
        chat("A?", "", "B?", "b"),
    ]
    whole, history, *last_only = tokens_of(check(write_rows(tmp_path / "rows.jsonl", rows), "--dump"))
    assert whole == history and last_only[0][0] == whole[0]
    assert [[text for _, text in trained_spans(make_tokenizer(), *row)] for row in last_only] == [["b<|im_end|>"]] * 2


def table(rows, delimiter=",", header=("instruction", "output")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def parquet(rows):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


@pytest.mark.parametrize("seed", range(3))
def test_every_container(check, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(readers, "_CHUNK", 37)  # so that values straddle the window's edge
    draw = random.Random(seed)
    rows = [{"instruction": words(draw), "output": draw.choice(WORDS)} for _ in range(12)]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    files = {
        "clean.jsonl": lines.encode(),
        "windows.jsonl": lines.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        "wide.jsonl": lines.encode("utf-16"),
        "wide_unmarked.JSONL": lines.encode("utf-16-be"),
        "lines.json": lines.encode(),
        "array.json": json.dumps(rows, indent=1).encode(),
        "array.jsonl": json.dumps(rows).encode(),
        "objects.json": "\n".join(json.dumps(row, indent=1) for row in rows).encode(),
        "packed.jsonl.gz": gzip.compress(lines.encode()),
        "frames.jsonl.zst": readers.zstd.compress(lines.encode()[:100]) + readers.zstd.compress(lines.encode()[100:]),
        "table.csv": table(rows).encode(),
        "excel.csv": ("My rows;\n\n" + table(rows, ";", (" Instruction", "OUTPUT")) + ";\n")
        .replace("\n", "\r\n")
        .encode("utf-8-sig"),
        "table.tsv": table(rows, "\t").encode("utf-16"),
        "from a chat.csv": f"Here it is:\n\n```csv\n{table(rows)}```\n".encode(),
        "table.csv.gz": gzip.compress(table(rows).encode()),
        "columns.parquet": parquet(rows),
    }
    expected = tokens_of(check(write_rows(tmp_path / "chat.jsonl", [chat(*row.values()) for row in rows]), "--dump"))
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        assert tokens_of(check(name, "--dump")) == expected, name


def test_parquet_adds_no_arguments_of_other_rows(check, tmp_path):
    rows = [chat("Hi", "") for _ in range(2)]
    for row, arguments in zip(rows, ({"a": 1}, {"b": "x"}), strict=True):
        row["messages"][1]["tool_calls"] = [{"function": {"name": "f", "arguments": arguments}}]
    (tmp_path / "rows.parquet").write_bytes(parquet(rows))
    assert tokens_of(check("rows.parquet", *QWEN3, "--dump")) == tokens_of(
        check(write_rows(tmp_path / "r.jsonl", rows), *QWEN3, "--dump")
    )


def nested(depth):
    row = chat("Hi", "")
    arguments = '{"a":' * depth + "1" + "}" * depth
    row["messages"][1]["tool_calls"] = [{"function": {"name": "f", "arguments": arguments}}]
    return row


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"messages": [', "not valid JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"instruction": "caf\xe9", "output": "x"}', "not valid UTF-8"),
        (b'{"instruction": "\\ud83d", "output": "x"}', "surrogate"),
        (7, "not a JSON object"),
        ({"ask": "a", "reply": "b"}, "--column"),
        ({"instruction": "a"}, "no known shape"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "unknown role 'wizard'"),
        ({"messages": [{"role": "user", "contnet": "a"}]}, "'contnet'"),
        ({"prompt": "a", "chosen": "b"}, "no rejected one"),
        (chat([{"type": "image_url", "image_url": {"url": "x"}}], "b"), "'image_url'"),
        (chat([{"type": "input_audio", "input_audio": {}}], "b"), "'input_audio'"),
        (chat("a", "b", images=["x.png"]), "'images'"),
        (chat("a", "<think>cut off"), "never closes"),
        (nested(70), "limit of 64"),
        (chat("a", "b", tools=[{"name": "f"}]), "--chat-template"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_stops_the_run_or_is_listed(train, tmp_path, line, cause):
    good = json.dumps(chat("Hi", "Yes")).encode()
    data = tmp_path / "rows.jsonl"
    data.write_bytes(b"\n".join([good, b"", line if isinstance(line, bytes) else json.dumps(line).encode(), good]))
    train("--data", data).refused("rows.jsonl, line 3", cause)
    assert "1 row dropped" in train("--data", data, "--skip-bad-rows", "--max-steps", 1).succeeded().out
    (listed,) = read_lines(tmp_path / "run/bad_rows.jsonl")
    assert listed["line"] == 3 and cause in listed["reason"] and listed["row"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("cut.json", json.dumps(numbered_rows(3)).encode()[:-1], "never closed"),
        ("broken.json", b'[\n{"text": "a"},\n{"text" "b"}]', "line 3"),
        ("cut.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 9)[:-9], "whole"),
        ("cut.jsonl.zst", readers.zstd.compress(b'{"text": "a"}\n' * 9)[:-2], "ended before"),
        ("cut.parquet", parquet([{"text": "a"}])[:-9], "whole"),
        ("quote.csv", b'instruction,output\na,"b\nc,d\n', "line 2: broken quotes"),
        ("header.csv", b'instruction,"output"x,input\na,b,c\n', "line 1: broken quotes"),
        ("wide.csv", b"instruction,output\na,b,c\n", "3 cells under 2"),
        ("fenced.csv", b"```\ntext\nOne.\n```\nAnything else?\n", "line 5: it stands below the fence"),
        ("bare.csv", b"a,b\nc,d\n", "--column"),
        ("sheet.xlsx", b"PK\x03\x04", "spreadsheet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file(check, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    check(name).refused(name, cause)


def test_an_oversized_row_is_refused(check, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_ROW_CHARACTERS", 200)
    data = write_rows(tmp_path / "rows.jsonl", [chat("a", "b" * 500), chat("a", "b")])
    check(data).refused("line 1", "over the limit")
    assert [row["row"] for row in check(data, "--skip-bad-rows", "--dump").sequences] == [1]


def test_spaces_after_a_tables_commas_belong_to_the_text_only_if_the_header_has_none(check, tmp_path):
    tables = {
        "clean": "question,answer\nSum?,3\n",
        "typed": "question, answer\nSum?, 3\n",
        "meant": "question,answer\nSum?, 3\n",
    }
    for name, text in tables.items():
        (tmp_path / f"{name}.csv").write_text(text)
    clean, typed, meant = (check(f"{name}.csv", "--dump").sequences for name in tables)
    assert clean == typed != meant


def test_quotes_in_plain_tsv_are_text(check, tmp_path):
    (tmp_path / "plain.tsv").write_text('question\tanswer\nWhat?\t"Hi" he said\nNext?\tYes\n')
    rows = [{"question": "What?", "answer": '"Hi" he said'}, {"question": "Next?", "answer": "Yes"}]
    assert (
        check("plain.tsv", "--dump").sequences == check(write_rows(tmp_path / "same.jsonl", rows), "--dump").sequences
    )


def test_columns_that_are_not_read_are_named(check, train, tmp_path):
    data = write_rows(tmp_path / "quiz.jsonl", [{"question": "Pick", "Choices": ["red", "blue"], "answer": "red"}])
    assert check(data, "--json").figures["unread_columns"] == ["choices"]
    assert "not read: choices" in train("--data", data, "--max-steps", 1).succeeded().out
