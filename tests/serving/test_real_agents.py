"""The real Codex and Claude Code, where they are on the PATH, started by the commands that `serve` prints.

A tiny model learns each client's recorded request by heart, with a call as its answer.
"""

import json
import os
import re
import shutil
import subprocess
from collections import Counter

import pytest
from transformers import AutoTokenizer

from common.dataset.read.logs.exchanges import read_request
from common.dataset.read.writing import as_row

from ..helpers import read_lines, write_rows
from ..small_models import make_model, save_twin
from .session import serving

ANSWER = "Found upstairs"
CLIENTS = {
    "Claude Code": ("claude", "-p 'Read the note.' --allowedTools Bash", "Bash", {"command": "cat note.txt"}),
    "Codex": ("codex", "exec --skip-git-repo-check 'Read the note.'", "exec_command", {"cmd": "cat note.txt"}),
}
# So small a model loses its way after a result that is framed otherwise than the one that it learned.
BEFORE_A_RESULT = {
    "Claude Code": "",
    "Codex": "Chunk ID: 73adda\nWall time: 0.0000 seconds\nProcess exited with code 0\n"
    "Original token count: 7\nOutput:\n",
}


@pytest.mark.integration
@pytest.mark.long
@pytest.mark.parametrize("client", CLIENTS)
def test_it_completes_a_turn_with_a_call_and_its_result(client, cli, tmp_path):
    program, words, tool, arguments = CLIENTS[client]
    if not shutil.which(program):
        pytest.skip(f"{program} is not on the PATH.")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 65536, "eos_token_id": tokenizer.eos_token_id}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    base = save_twin(tmp_path / "base", make_model(**sizes, num_hidden_layers=1, initializer_range=0.02), tokenizer)
    (tmp_path / "work").mkdir()
    (tmp_path / "work/note.txt").write_text("The ladder is in the attic.\n")
    training = ["--base-model", base, "--chat-template", "chatml-tools", "--no-use-lora", "--report-to", "none"]
    training += ["--lr", 1e-2, "--schedule", "constant", "--val-split", 0, "--batch-size", 1, "--grad-accum", 1]
    training += ["--max-seq-length", 65536]

    def session(name, rows, steps):
        data = write_rows(tmp_path / f"{name}.jsonl", rows)
        cli("train", *training, "--data", data, "--max-steps", steps, "--output-dir", f"{name}/agent").succeeded()
        with serving(tmp_path / name / "agent", "--record", tmp_path / name / "recorded") as (_, _, printed):
            command = re.search(rf"{client}:\n(.*?[^\\])\n", printed, re.DOTALL)[1]
            (tmp_path / name / "home").mkdir()
            environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path / name / "home")}
            environment["TMPDIR"] = str(tmp_path / "work")  # with its home in there, Codex has no sandbox
            options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 300}
            ended = subprocess.run(["sh", "-c", f"{command} {words}"], cwd="work", env=environment, **options)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout, read_lines(next((tmp_path / name / "recorded").iterdir()))

    greeting = {"messages": [{"role": "user", "content": "Hi " * 40}, {"role": "assistant", "content": "Hi."}]}
    _, asked = session("first", [greeting], 30)
    row = as_row(read_request(asked[0]["request"], Counter()))
    call = {"id": "a", "function": {"name": tool, "arguments": arguments}}
    row["messages"] += [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": BEFORE_A_RESULT[client] + "The ladder is in the attic."},
        {"role": "assistant", "content": ANSWER},
    ]
    printed, exchanges = session("second", [row], 70)
    assert printed.strip() == ANSWER and "The ladder is in the attic." in json.dumps(exchanges[-1]["request"])
