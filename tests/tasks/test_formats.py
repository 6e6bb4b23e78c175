"""Harbor's folders, rows with a reward, the generated tasks, and `check-tasks`."""

from pathlib import Path

import pytest

from common.errors import UserError
from common.tasks.dockerfile import NeedsImage, read_dockerfile
from common.tasks.rewards import NoReward, RewardFunction
from common.tasks.shell_tasks import write_shell_tasks
from common.tasks.task import read_tasks

from ..helpers import contents, write_rows
from .making import needs_bubblewrap, write_task


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"config": "[environment]\ngpus = 1"}, "environment.gpus"),
        ({"config": "[[steps]]\nname = 'a'"}, "steps"),
        ({"config": "[agent]\nuser = 'bob'"}, "agent.user"),
        ({"config": "[verifier.env]\nKEY = '${OPENAI_API_KEY}'"}, "takes OPENAI_API_KEY from your environment"),
        ({"config": "[agent]\ntimeout_sec = -1"}, "malformed"),
        ({"config": "["}, "malformed"),
        ({"environment/docker-compose.yaml": ""}, "docker-compose.yaml"),
        ({"tests/test.sh": None}, "no tests/test.sh"),
        ({"tests/test.sh": "#!/bin/bash\r\n"}, "Windows line endings"),
        ({"instruction": " \n"}, "empty"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(changes, named, cli, tmp_path):
    write_task(tmp_path / "tasks/good")
    write_task(tmp_path / "tasks/odd", **changes)
    cli("check-tasks", "tasks").refused("1 of the tasks", "odd: ", named)


def test_a_task_cannot_take_the_users_files_in(cli, tmp_path):
    (write_task(tmp_path / "task") / "environment/keys").symlink_to(tmp_path)
    cli("check-tasks", "task").refused("environment/keys is a link that leads out")


def test_a_mistyped_key_is_named_and_plan_takes_the_flags_of_train(cli, twin, tmp_path):
    write_task(tmp_path / "task", config="[agent]\ntimeout = 3")
    outcome = cli("plan", "--base-model", twin, "--tasks", "task", "--agent", "codex", "--temperature", 0.7).succeeded()
    assert "'agent.timeout'" in outcome.err and "  Tries " in outcome.out


def test_a_canary_a_bom_and_the_older_sizes(tmp_path):
    write_task(tmp_path / "task", config="\ufeff[environment]\nmemory = '2G'", instruction="\ufeff# canary\nGo.\r\n")
    (task,) = read_tasks(tmp_path / "task")["train"]
    assert (task.instruction, task.limits.memory_mb) == ("Go.", 2048)


def test_a_dockerfile_is_read_as_docker_reads_it(tmp_path):
    text = "FROM x\nENV A=/srv \\\n  B=b\n# RUN no\nworkdir $A\nWORKDIR ${B}\nCOPY *.txt ./\nCOPY ../one.txt /two"
    for name, content in {"Dockerfile": text, "one.txt": ""}.items():
        (tmp_path / name).write_text(content)
    placement = read_dockerfile(tmp_path)
    assert placement.workdir == "/srv/b"
    assert placement.files == [(tmp_path / "one.txt", "/srv/b/one.txt"), (tmp_path / "one.txt", "/two")]
    for line in ("RUN apt-get update", "COPY --chmod=700 one.txt /", "FROM y", "USER bob", "ADD https://a.invalid/b /"):
        (tmp_path / "Dockerfile").write_text(f"FROM x\n{line}")
        with pytest.raises(NeedsImage):
            read_dockerfile(tmp_path)


@needs_bubblewrap
def test_check_tasks_names_each_faulty_task(cli, tmp_path):
    write_task(tmp_path / "tasks/good")
    write_task(tmp_path / "tasks/unsolved", solution="touch b")
    write_task(tmp_path / "tasks/free", test='echo \'{"reward": 1, "style": 0}\' > /logs/verifier/reward.json')
    write_task(tmp_path / "tasks/broken", test="echo nan > /logs/verifier/reward.txt")
    write_task(tmp_path / "tasks/strict", test="set -e; [ -f a ]; echo 1 > /logs/verifier/reward.txt")
    outcome = cli("check-tasks", "tasks")
    assert "strict: it broke with nothing done" in outcome.out and "broken: it broke with its solution" in outcome.out
    assert outcome.status == 1 and "good" not in outcome.out and "1 of 5 tasks passed" in outcome.out
    for line in ("unsolved: its solution fails", "free: doing nothing passes", "own programs"):
        assert line in outcome.out
    write_task(tmp_path / "built", **{"environment/Dockerfile": "FROM x\nRUN true"})
    cli("check-tasks", "built", "--sandbox", "bubblewrap").refused("built: its Dockerfile has RUN")
    write_task(tmp_path / "lacking", **{"environment/Dockerfile": "FROM x\nCOPY gone /"})
    cli("check-tasks", "lacking").refused("copies gone", "Change them")


@needs_bubblewrap
def test_the_generated_tasks_are_seeded_sound_and_held_out_by_their_words(cli, tmp_path):
    for name, seed in (("first", 1), ("again", 1), ("other", 2)):
        write_shell_tasks(tmp_path / name, seed, 24, 8)
    assert contents(tmp_path / "first") == contents(tmp_path / "again") != contents(tmp_path / "other")
    trained, held = ({path.stem for path in tmp_path.glob(f"first/{split}/*/*/files/*")} for split in ("train", "val*"))
    assert held and not held & trained
    write_shell_tasks(tmp_path / "reworded", 1, 24, 8, wording="reworded")
    first, reworded = contents(tmp_path / "first"), contents(tmp_path / "reworded")
    assert {name for name in first if first[name] != reworded[name]} == {n for n in first if "instruction" in str(n)}
    assert "8 of 8 tasks passed" in cli("check-tasks", "first/validation").succeeded().out


REWARDS = """
def as_trl_calls_it(prompts, completions, answer, **others):
    assert prompts == [[{"role": "user", "content": "Hi"}]] * len(answer) and "completion_ids" in others
    texts = [completion[0]["content"] for completion in completions]
    return [{"none": None, "nan": float("nan")}.get(text, text == wanted) if 1 / len(text) else 0
            for text, wanted in zip(texts, answer)]

def needs_more(completions, solution):
    return []

def gives_one(completions):
    return 1.0
"""


def test_a_reward_function_is_called_as_trl_calls_it_and_no_reward_is_no_zero(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": [{"role": "user", "content": "Hi"}], "answer": "yes"}])
    Path("rewards.py").write_text(REWARDS)
    tasks, texts = read_tasks(rows)["train"], ["yes", "no", "none", "nan", ""]
    found = RewardFunction("rewards.py:as_trl_calls_it", tasks).rewards(tasks[0], texts, [[1]] * 5)
    assert found[:2] == [1, 0] and all(isinstance(each, NoReward) for each in found[2:])
    assert "ZeroDivisionError in rewards.py, line 5" in str(found[4])
    with pytest.raises(UserError, match="needs 'solution'"):
        RewardFunction("rewards.py:needs_more", tasks)
    with pytest.raises(UserError, match="must return a list"):
        RewardFunction("rewards.py:gives_one", tasks).rewards(tasks[0], ["a"], [[1]])
    with pytest.raises(UserError, match="line 2.*no prompt"):
        read_tasks(write_rows(rows, [{"prompt": "Hi"}, {"prompt": " "}]))


def test_rows_on_one_line_or_in_files_of_one_name_are_tasks_apart(tmp_path):
    for folder in ("rows/first", "rows/second"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "all.json").write_text('[{"prompt": "a"}, {"prompt": "b"}]')
    names = [task.name for task in read_tasks(tmp_path / "rows")["train"]]
    assert names == ["all.json:1", "all.json:1#2", "all.json:1#3", "all.json:1#4"]
