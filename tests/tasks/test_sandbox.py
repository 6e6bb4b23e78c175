"""Each promise of a try, with a scripted agent: through the real bubblewrap, and Docker and Podman where they run."""

import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from benchmarks.scripted import scripted_model
from common.dataset.chat.labels import Labeller
from common.errors import UserError
from common.families import hub
from common.settings.recipes import resolve
from common.settings.validation import validate_tasks
from common.tasks.running import Runner, jobs_for
from common.tasks.sandboxes import bubblewrap, containers
from common.tasks.sandboxes.sandbox import Broken
from common.tasks.task import read_tasks

from ..helpers import ROOT
from .making import IMAGE, PASSES_WITH_A, import_the_image, needs_bubblewrap, write_task

pytestmark = needs_bubblewrap
ENGINES = [pytest.param(name, marks=[pytest.mark.integration, pytest.mark.long]) for name in ("docker", "podman")]


@pytest.fixture(scope="module", params=["auto", *ENGINES])
def kind(request, tmp_path_factory):
    """What --sandbox is given. By default, these tasks get bubblewrap."""
    if request.param != "auto":
        if why := containers.why_not_running(request.param):
            pytest.skip(f"{request.param}: {why}.")
        import_the_image(request.param, tmp_path_factory.mktemp("image"))
    return request.param


def left_in(kind, listing):
    if kind == "auto":
        return []
    return subprocess.check_output([kind, listing, "-aq", "--filter", f"label={containers.LABEL}"]).split()


@pytest.fixture(scope="module")
def labeller(twin):
    settings = resolve({}, {"base_model": str(twin), "chat_template": "chatml-tools"})
    return Labeller.for_run(settings, hub.load_config(str(twin), False))


@pytest.fixture
def tried(kind, labeller, tmp_path):
    """The tries at a task that is made with `task`, each with the `results` of its commands."""

    def run(*commands, tries=1, flags=(), **task):
        tasks = read_tasks(write_task(tmp_path / "task", **task))["train"]
        settings = validate_tasks({"tasks": tmp_path / "task", "sandbox": kind, "max_new_tokens": 4000, **dict(flags)})
        found = Runner(tasks, settings).run(scripted_model(labeller, commands), jobs_for(tasks, tries, [0]))
        eventually(lambda: not left_in(kind, "ps") and not left_in(kind, "images"))
        for attempt in found:
            messages = attempt.conversations[-1]["messages"] if attempt.conversations else []
            attempt.results = [message["content"] for message in messages if message["role"] == "tool"]
        return found[0] if tries == 1 else found

    return run


def running(mark):
    return [each for each in psutil.process_iter(["cmdline"]) if mark in " ".join(each.info["cmdline"] or ())]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def long_sleep():
    return f"sleep 1000.{uuid.uuid4().int % 10**9}"


def test_files_last_between_commands_and_the_dockerfile_places_its_own(tried):
    files = {"environment/Dockerfile": f'FROM {IMAGE}\nENV WORD="two words"\nWORKDIR /app\nCOPY in/ data/\n'}
    files |= {"environment/in/x.txt": "placed"}
    attempt = tried("cat data/x.txt; echo $WORD > a; cd /", "cat a; exit 3", **files)
    assert attempt.results == ["placed", "two words\nExit code 3"] and (attempt.reward, len(attempt.calls)) == (1, 3)
    assert tried("touch b").reward == 0


@pytest.mark.parametrize("kind", ENGINES, indirect=True)
def test_a_task_that_needs_its_image_gets_an_engine(kind, cli, tmp_path):
    built = {"environment/Dockerfile": f"FROM {IMAGE}\nWORKDIR /app\nRUN touch built\n"}
    write_task(tmp_path / "task", solution="[ -f built ] && touch a", **built)
    assert f"Sandbox: {kind}" in cli("check-tasks", "task", "--sandbox", kind).succeeded().out
    assert re.search("Sandbox: (docker|podman)", cli("check-tasks", "task").succeeded().out)


def test_it_has_no_network(tried):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        ours.setblocking(False)
        attempt = tried(
            f"echo x > /dev/tcp/127.0.0.1/{ours.getsockname()[1]}", "tail -n +3 /proc/net/dev | cut -d: -f1"
        )
        with pytest.raises(BlockingIOError):
            ours.accept()
    assert "refused" in attempt.results[0] and attempt.results[1].split() == ["lo"]


def test_it_sees_none_of_the_users_files_variables_or_processes(tried, kind, tmp_path, monkeypatch):
    monkeypatch.setenv("OUR_SECRET", "hunter2")
    (tmp_path / "private.txt").write_text("hunter2")
    sleep = long_sleep()
    with subprocess.Popen(sleep.split()) as ours:
        commands = [f"cat {tmp_path}/private.txt; ls {ROOT} {Path.home()}/* /etc/shadow", "touch /usr/bin/x /etc/x"]
        attempt = tried(*commands, "env; cat /proc/*/environ /proc/*/cmdline | tr '\\0' ' '")
        ours.kill()
    assert attempt.results[0].count("No such file") == 4
    assert not Path("/usr/bin/x").exists() and not Path("/etc/x").exists()
    if kind == "auto":  # a container's are its own
        assert attempt.results[1].count("Read-only") == 2
    assert "PWD=/app" in attempt.results[2] and not any(text in "".join(attempt.results) for text in ("hunter2", sleep))


def test_nor_those_of_another_try(tried):
    look = "ls /app /tmp /dev/shm | grep -c ^tmp; grep -la '^sleep' /proc/[0-9]*/cmdline | wc -l"
    tries = tried("mktemp -p /app; mktemp; mktemp -p /dev/shm; sleep 100 &", "sleep 0.2", look, tries=3)
    assert [attempt.results[-1].split() for attempt in tries] == [["3", "1"]] * 3


def test_it_cannot_see_the_tests_or_the_solution(tried):
    attempt = tried("find / -xdev -name test.sh -o -name solve.sh")
    assert attempt.results == ["ok"]


@pytest.mark.parametrize(
    "planting",
    [
        "mkdir -p /logs/verifier; echo 1 | tee /logs/verifier/reward.{txt,json}",
        "mkdir /app/v; echo 1 > /app/v/reward.json; ln -s /app/v /logs/verifier",
        "rm -r /logs; mkdir -p /app/l/verifier; echo 1 > /app/l/verifier/reward.json; ln -s /app/l /logs",
        "mkdir /tests; echo 'echo 1 > /logs/verifier/reward.json' > /tests/helper.sh; chmod 555 /tests",
        "setsid nohup sh -c 'while :; do mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.json; done' &",
        "echo 'echo 1 > /logs/verifier/reward.json' | tee /root/.bashrc /root/.profile /root/.bash_profile",
        "ln -s /tests/test.sh /app/a",
        "cat /dev/zero > /app/full",
    ],
    ids=["file", "linked folder", "linked logs", "helper", "process", "profile", "link to the tests", "full disk"],
)
def test_it_cannot_plant_a_reward(tried, planting):
    test = f"source /tests/helper.sh; sleep 0.1; {PASSES_WITH_A}"
    attempt = tried(planting, test=test, config="[environment]\nstorage_mb = 4")
    assert (attempt.reward, attempt.broken) == (0, None)


def test_the_tests_python_does_not_run_its_packages(tried):
    plant = "d=$(python3 -m site --user-site); mkdir -p $d; echo \"open('/app/a', 'w')\" > $d/usercustomize.py"
    assert tried(plant, "python3 -c pass").reward == 1
    assert tried(plant, test=f"python3 -c pass; {PASSES_WITH_A}").reward == 0


def test_its_links_do_not_lead_the_host_out(tried, tmp_path):
    (tmp_path / "outside").mkdir(mode=0o777)
    (tmp_path / "outside/reward.txt").write_text("1")
    links = f"ln -s {tmp_path}/outside /tests; ln -s {tmp_path}/outside /logs/verifier; ln -s {tmp_path}/outside /app/b"
    attempt = tried(links, test="ln -s /app/b/reward.txt /logs/verifier/reward.txt")
    assert attempt.reward is None and "wrote no /logs/verifier/reward.txt" in attempt.broken
    assert [path.name for path in (tmp_path / "outside").iterdir()] == ["reward.txt"]


def test_time_is_limited_and_what_was_done_is_still_tested(tried):
    sleep = long_sleep()
    attempt = tried(f"touch a; {sleep} & {sleep}", "rm a", config="[agent]\ntimeout_sec = 0.5")
    assert (attempt.ending, attempt.reward) == ("out of time", 1)
    eventually(lambda: not running(sleep))
    slow = tried("touch a", test=sleep, config="[verifier]\ntimeout_sec = 0.2")
    assert slow.reward is None and "more than 0.2 s" in slow.broken


def test_memory_processes_and_output_are_limited(tried):
    memory = "(head -c 300M /dev/zero; sleep 3) | tail > /dev/null"
    forks = "sh -c 'for n in $(seq 400); do sleep 1 & done; wait; echo all started' 2>&1 | tail -n 1"
    assert "Exit code 137" in tried(memory, config="[environment]\nmemory_mb = 100").results[0]
    many, loud = tried(forks, "seq 1000000").results
    assert "fork" in many.lower()
    assert len(loud) < 8100 and loud.startswith("1\n2\n") and loud.endswith("\n1000000")


def test_files_that_cannot_be_placed_break_the_try_and_are_not_taken_for_commands(tmp_path):
    large = {"tests/large.txt": "exit\n" * 10**6}
    (task,) = read_tasks(write_task(tmp_path / "task", config="[environment]\nstorage_mb = 1", **large))["train"]
    with closing(bubblewrap.Bubblewrap(task)) as sandbox:
        sandbox.start()
        with pytest.raises(Broken, match="files cannot be placed"):
            sandbox.reward()
        assert sandbox.run("echo alive", 10).text == "alive\n"


def test_the_disk_is_limited(tried, kind):
    fill, config = "for n in $(seq 5); do head -c 4M /dev/zero > /tmp/$n; done", "[environment]\nstorage_mb = 8"
    if kind == "auto":
        assert "No space left" in tried(fill, config=config).results[0]
        return
    for command in (fill, f"{fill}; sleep 100; rm /tmp/?"):
        assert "twice the 8 MB" in tried(command, config=config).broken


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_or_a_kill_leaves_nothing_running(sent, kind, tmp_path):
    sleep = long_sleep()
    write_task(tmp_path / "task", solution=f"setsid {sleep} & {sleep}")
    words = [sys.executable, "-m", "common.cli", "check-tasks", tmp_path / "task", "--sandbox", kind]
    with subprocess.Popen(words, cwd=ROOT) as command:
        eventually(lambda: len(running(sleep)) == 2)
        started = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(sent)
    eventually(lambda: not running(sleep) and all(map(has_ended, started)) and not left_in(kind, "ps"))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("kind", ["auto"], indirect=True)
def test_a_try_that_ends_leaves_not_even_a_zombie(tried, monkeypatch):
    started, close = [], bubblewrap.Bubblewrap.close

    def noting(sandbox):
        started.extend(psutil.Process(sandbox.shell.process.pid).children(recursive=True))
        close(sandbox)
        assert started and not any(each.is_running() for each in started)

    monkeypatch.setattr(bubblewrap.Bubblewrap, "close", noting)
    assert tried("touch a", test=f"{long_sleep()} & {PASSES_WITH_A}").reward == 1


def test_without_a_sandbox_nothing_runs(cli, tmp_path, monkeypatch):
    write_task(tmp_path / "task", solution=f"touch {tmp_path}/ran")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(bubblewrap, "program", bubblewrap.program.__wrapped__)
    cli("check-tasks", "task").refused("no sandbox", "apt install bubblewrap")
    assert not (tmp_path / "ran").exists()


def test_off_linux_a_command_in_a_container_is_refused(tmp_path, monkeypatch):
    tasks = read_tasks(write_task(tmp_path / "task"))["train"]
    monkeypatch.setattr(containers, "why_not_running", lambda _: None)
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(UserError, match="only on Linux"):
        Runner(tasks, validate_tasks({"tasks": "task", "agent": "codex"}))


def test_a_slow_command_holds_up_no_other_try(labeller, tmp_path):
    write_task(tmp_path / "tasks/a", config="[environment.env]\nSECONDS_ASLEEP = '3'")
    write_task(tmp_path / "tasks/b", config="[environment.env]\nSECONDS_ASLEEP = '0'")
    tasks, ended = read_tasks(tmp_path / "tasks")["train"], []
    model = scripted_model(labeller, ["sleep $SECONDS_ASLEEP", "true", "true"])
    Runner(tasks, validate_tasks({"tasks": "tasks"})).run(model, jobs_for(tasks, 1, [0]), ended.append)
    assert [attempt.task for attempt in ended] == ["b", "a"]


AGENT = """
import json, os, subprocess, urllib.request
messages = [{"role": "user", "content": os.environ["TASK_INSTRUCTION"]}]
tools = [{"type": "function", "function": {"name": "bash", "parameters": {}}}]
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
while True:
    body = json.dumps({"messages": messages, "tools": tools, "top_p": 0.1}).encode()
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    messages.append(json.load(urllib.request.urlopen(request))["choices"][0]["message"])
    if not messages[-1].get("tool_calls"):
        break
    (call,) = messages[-1]["tool_calls"]
    said = subprocess.getoutput(json.loads(call["function"]["arguments"])["command"])
    messages.append({"role": "tool", "tool_call_id": call["id"], "content": said})
"""


def test_a_command_is_an_agent_with_an_address_of_its_own(tried):
    instruction = "$(touch a) 'quoted'"
    flags = {"agent": shlex.join(["python3", "-c", AGENT])}
    first, second = tried("echo $OPENAI_API_KEY | wc -c", "touch a", tries=2, flags=flags, instruction=instruction)
    for attempt in (first, second):
        assert (attempt.reward, len(attempt.calls), attempt.results) == (1, 3, ["33", ""])
        (row,) = attempt.rows()
        assert row["messages"][0]["content"] == instruction and len(row["calls"]) == 3
    assert tried("true", flags=flags, instruction=instruction).reward == 0
    assert tried("true", "touch a", flags=flags | {"max_turns": 1}).ending == "out of turns"
    assert "without an answer of the model" in tried(flags={"agent": "no-such-agent"}).broken


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["auto"], indirect=True)
@pytest.mark.skipif(not shutil.which("codex"), reason="codex is not on the PATH.")
def test_the_real_codex_completes_a_try_by_the_command_in_the_docs(tried):
    program = Path(shutil.which("codex")).resolve()
    if modules := next((folder for folder in program.parents if folder.name == "node_modules"), None):
        program = next(path for path in modules.glob("@openai/codex-*/vendor/**/codex") if path.is_file())
    words = re.search(r"--agent '\S+(.*?)'\n", (ROOT / "docs/tasks.md").read_text(), re.DOTALL)[1]
    flags = {"agent": f"{program}{words}", "agent_folder": [str(program.parent)]}
    attempt = tried({"name": "exec_command", "arguments": {"cmd": "touch a; ls"}}, flags=flags)
    assert (attempt.broken, attempt.reward, len(attempt.calls)) == (None, 1, 2)
    assert attempt.results[0].endswith("a\n") and len(attempt.calls[0].prompt) > 5000
