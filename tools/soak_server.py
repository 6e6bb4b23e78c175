"""Keeps clients of all three APIs on a real server, with hang-ups and bad requests among them.

It fails on any status from 500 on, on a good request without its answer, and if the server's memory keeps growing.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import httpx
import psutil

ROOT = Path(__file__).resolve().parent.parent
COMMAND = [sys.executable, "-m", "common.cli"]
MOST_GROWTH = 1.05  # of the memory's peak, from the middle third of the time to the last
FIELDS = {"/v1/chat/completions": "messages", "/v1/responses": "input", "/v1/messages": "messages"}
JUNK: list[Any] = [None, -1, 1e99, "", "text", [], [None], [{}], {}, {"type": []}, True]
JUNK += [[{"role": "user", "content": [7]}]]
OPTIONS = ("messages", "input", "system", "tools", "stop", "temperature", "top_k", "max_tokens", "logit_bias", "n")
WORDS = (ROOT / "data/general_prompts.txt").read_text(encoding="utf-8").split()


async def client(url: str, seed: int, deadline: float, outcomes: Counter[str]) -> None:
    dice, history = random.Random(seed), list[Any]()
    async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as http:
        while time.monotonic() < deadline:
            history = history if len(history) < 8 else []
            history.append({"role": "user", "content": " ".join(dice.choices(WORDS, k=dice.randint(1, 60)))})
            path, kind = dice.choice(list(FIELDS)), dice.choices(("good", "hang-up", "bad", "long"), (12, 4, 4, 1))[0]
            limit = "max_output_tokens" if path == "/v1/responses" else "max_tokens"
            body = {FIELDS[path]: history, "stream": dice.random() < 0.6, "temperature": 1, limit: dice.randint(1, 24)}
            if kind == "bad":
                body[dice.choice(OPTIONS)] = dice.choice(JUNK)
            elif kind == "long":
                body[FIELDS[path]] = [{"role": "user", "content": "word " * 400_000}]
            try:
                async with asyncio.timeout(dice.uniform(0, 1) if kind == "hang-up" else None):
                    reply = await http.post(path, content=json.dumps(body))
            except TimeoutError:
                outcomes["hung up"] += 1
                continue
            has_failed = re.search(r'^data: .*("error": \{"(?!code": "context_length))', reply.text, re.MULTILINE)
            is_wrong = reply.status_code >= 500 or has_failed or (kind in ("good", "hang-up") and reply.is_error)
            outcomes[f"WRONG: {kind}, {reply.text[-200:]}" if is_wrong else f"{kind}: {reply.status_code}"] += 1
            history.append({"role": "assistant", "content": "Noted."})


async def soak(url: str, server: psutil.Process, clients: int, seconds: float) -> tuple[Counter[str], list[int]]:
    outcomes, memory, deadline = Counter[str](), [], time.monotonic() + seconds
    work = asyncio.gather(*(client(url, seed, deadline, outcomes) for seed in range(clients)))
    while time.monotonic() < deadline:
        memory.append(server.memory_info().rss)
        await asyncio.sleep(seconds / 120)
    await work
    return outcomes, memory


def main() -> None:
    parser = argparse.ArgumentParser(prog="make soak-serve", description=__doc__)
    parser.add_argument("--run", type=Path, help="what is served (a step of the tiny twin)")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--minutes", type=float, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = arguments.run.resolve() if arguments.run else Path(scratch, "run")
        if not arguments.run:
            flags = ["--tiny", "--quantization", "none", "--max-steps", "1", "--replay", "0", "--output-dir", str(run)]
            subprocess.run([*COMMAND, "train", *flags], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        flags = ["--port", "0", "--record", f"{scratch}/recorded", "--cache-tokens", "32768"]
        with subprocess.Popen(
            [*COMMAND, "serve", str(run), *flags], cwd=ROOT, stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                url = next(found[1] for line in server.stdout or () if (found := re.search(r"at (http\S+)/v1", line)))
                work = soak(url, psutil.Process(server.pid), arguments.clients, 60 * arguments.minutes)
                outcomes, memory = asyncio.run(work)
            finally:
                server.terminate()
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:8,}  {outcome}")
    third = len(memory) // 3
    peaks = [max(memory[number * third : (number + 1) * third]) / 2**20 for number in range(3)]
    print(f"The server's peak memory in each third: {', '.join(f'{peak:,.0f}' for peak in peaks)} MiB")
    if peaks[2] > MOST_GROWTH * peaks[1] or any(outcome.startswith("WRONG") for outcome in outcomes):
        sys.exit("The soak failed.")


if __name__ == "__main__":
    main()
