"""Docker and Podman, where one runs. The image is made of a few of this machine's programs, so nothing is pulled."""

import re
import shutil
import socket
import subprocess
import tarfile
from contextlib import closing

import pytest

from common.tasks.sandboxes import containers
from common.tasks.task import read_tasks

from .making import PASSES_WITH_A, write_task

PROGRAMS = "bash sh cat chmod env find head mkdir realpath rm sleep tail tar timeout touch tr"
IMAGE = "localhost/zen-trainer-test:1"


@pytest.fixture(params=["docker", "podman"])
def engine(request, tmp_path):
    if why := containers.why_not_running(request.param):
        pytest.skip(f"{request.param}: {why}.")
    programs = [shutil.which(name, path="/usr/bin:/bin") for name in PROGRAMS.split()]
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    with tarfile.open("image.tar", "w", dereference=True) as image:
        for path in {*programs, *libraries, "/bin/bash", "/bin/sh"}:
            image.add(path)
    subprocess.run([request.param, "import", "--change", "ENV PATH=/usr/bin:/bin", "image.tar", IMAGE], check=True)
    return request.param


@pytest.mark.integration
@pytest.mark.long
def test_a_task_that_needs_its_image(engine, cli, tmp_path):
    built = {"environment/Dockerfile": f"FROM {IMAGE}\nWORKDIR /app\nRUN touch built\n"}
    folder = write_task(tmp_path / "task", f"sleep 0.2; {PASSES_WITH_A}", "[ -f built ] && touch a", **built)
    assert f"Sandbox: {engine}" in cli("check-tasks", "task", "--sandbox", engine).succeeded().out

    (task,) = read_tasks(folder)["train"]
    sandbox = containers.Container(task, engine, containers.image_of(engine, task), [], False)
    with closing(sandbox), socket.create_server(("127.0.0.1", 0)) as ours:
        sandbox.start()
        assert "refused" in sandbox.run(f"echo > /dev/tcp/127.0.0.1/{ours.getsockname()[1]}", 10).text
        assert sandbox.run(f"cat /tests/test.sh {folder}/task.toml", 10).text.count("No such file") == 2
        sandbox.run("while sleep 0.01; do mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.json; done &", 10)
        assert sandbox.reward()[0] == 0
    for listing in ("ps", "images"):
        assert not subprocess.check_output([engine, listing, "-aq", "--filter", f"label={containers.LABEL}"])
