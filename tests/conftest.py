import gc
import json
import signal
import sys
from typing import NamedTuple

import pytest
import transformers

from common.cli import main
from common.planner.hardware import this_machine

from .helpers import numbered_rows, write_rows
from .loopback_hub import TOKEN, Hub
from .small_models import save_twin

transformers.logging.disable_progress_bar()
signal.signal(signal.SIGINT, signal.default_int_handler)  # under `make test &`, children would ignore Ctrl-C


def pytest_collection_finish():
    """The product collects garbage before it loads a model. Each time, that would walk all that was imported."""
    gc.freeze()


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def succeeded(self):
        assert self.status == 0, self.err
        return self

    def refused(self, *phrases):
        """Exit 2, with one message that holds all of the phrases."""
        assert self.status == 2, self
        assert self.err.count("Error: ") == 1 and "Traceback" not in self.err
        assert "Loading " not in self.out
        for phrase in phrases:
            assert phrase in self.err

    @property
    def figures(self):
        return json.loads(self.succeeded().out)

    @property
    def sequences(self):
        return [json.loads(line) for line in self.succeeded().out.splitlines()]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch, twins_folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ZEN_TRAINER_DEVICE", "cpu")  # unless a test asks for `each_device`
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/twins").symlink_to(twins_folder)
    monkeypatch.setenv("ZEN_TRAINER_CACHE", str(tmp_path / "cache"))


@pytest.fixture(params=["cpu", *(["cuda"] if this_machine().device == "cuda" else [])])
def each_device(request, scratch, monkeypatch):
    if request.param == "cuda":
        monkeypatch.delenv("ZEN_TRAINER_DEVICE")
    return request.param


@pytest.fixture(scope="session")
def twin(tmp_path_factory):
    return save_twin(tmp_path_factory.mktemp("models") / "Twinkle-1M")


@pytest.fixture(scope="session")
def twins_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("twins")


@pytest.fixture
def rows_file(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", numbered_rows(40))


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        sys.stdout.flush()
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def train(cli, twin, tmp_path):
    """`zen-trainer train` on the twin, into tmp_path/run. Later flags replace these."""
    base = ["--base-model", twin, "--quantization", "none", "--output-dir", tmp_path / "run"]
    return lambda *arguments: cli("train", *base, *arguments)


@pytest.fixture
def check(cli, twin):
    return lambda *arguments: cli("check-data", "--base-model", twin, *arguments)


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    server = Hub(tmp_path_factory.mktemp("cloud"))
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("common.cloud.following.SECONDS_BETWEEN_LOOKS", 0.05)
    yield server
    server.close()
