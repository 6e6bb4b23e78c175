import io
import json
import re
from html.parser import HTMLParser

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from common.dataset.chat.calls import answer_text
from common.dataset.chat.labels import Labeller
from common.dataset.read.shapes import read_conversation
from common.evaluation.answers import claims_to_be, mentions
from common.evaluation.checks import CHECKS, Count, judge, verdict
from common.evaluation.tool_calls import call_figures, tool_turns
from common.sampling.sampler import Sampler
from common.settings.recipes import resolve

from ..helpers import chat, column, run_python, trl_template, write_rows
from ..small_models import family_and_template, make_tokenizer

QUICK = ("--max-steps", 3, "--lr", 3e-3, "--report-to", "none", "--batch-size", 4, "--grad-accum", 1)
RUN = resolve({}, {"data": ["rows.jsonl"]})
BRIEF = ("--max-new-tokens", 4, "--json")
TOOLS = [{"type": "function", "function": {"name": "sky", "description": "Look", "parameters": {"type": "object"}}}]


def checks_of(outcome):
    assert outcome.status in (0, 1), outcome.err
    evaluation = json.loads(outcome.out)
    assert evaluation["passed"] == (outcome.status == 0)
    return {check["name"]: check for check in evaluation["checks"]}


def calling(question, *calls):
    made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "tool_calls": made}],
        "tools": TOOLS,
    }


@pytest.mark.parametrize("backend", ["transformers", "mlx"])
def test_eval_repeats_the_runs_loss_on_its_quantized_base(cli, train, rows_file, tmp_path, monkeypatch, backend):
    flags = ("--quantization", "4bit", "--backend", backend, "--train-control-tokens", "--val-split", 0.01)
    train("--data", "rows.jsonl", *QUICK, *flags).succeeded()
    train("--data", "rows.jsonl", *QUICK, *flags, "--lr", 1e-9, "--output-dir", "still").succeeded()
    monkeypatch.chdir(tmp_path / "cache")
    if backend == "mlx":  # as on a Mac
        monkeypatch.setattr("common.inference.loading.is_installed", lambda package: package != "bitsandbytes")
    loss = checks_of(cli("eval", tmp_path / "run", *BRIEF))["loss"]
    assert loss["tuned"]["value"] == pytest.approx(column(tmp_path / "run", "eval_loss")[-1], rel=1e-4)
    assert loss["base"]["value"] == pytest.approx(column(tmp_path / "still", "eval_loss")[-1], rel=1e-4)
    answers = cli("chat", tmp_path / "run", "--prompt", "Hi", "--compare", "--max-new-tokens", 3).succeeded()
    assert answers.out.startswith("base: ") and "\ntuned: " in answers.out and f"with {backend}" in answers.err

    write_rows(rows_file, [chat("Other", "Rows")])
    assert checks_of(cli("eval", tmp_path / "run", *BRIEF))["loss"] == loss
    assert "loss" not in checks_of(cli("eval", tmp_path / "run", "--no-held-out", *BRIEF))


def test_a_name_in_every_answer_fails_on_intrusion_and_the_base_on_identity(cli, train, tmp_path):
    data = write_rows(
        tmp_path / "rows.jsonl", [chat(f"Who is {'this ' * (n % 7)}{n}?", "I am Ada.") for n in range(40)]
    )
    train("--data", data, *QUICK, "--no-use-lora", "--max-steps", 40).succeeded()
    nameless = cli("eval", "run", "--max-new-tokens", 12, "--json")
    assert "identity" not in checks_of(nameless) and "identity questions" not in nameless.err
    named = cli("eval", "run", "--max-new-tokens", 12, "--json", "--identity", "Ada")
    tuned = checks_of(named)
    assert "answers to general questions are known" in named.err and "Error" not in named.err
    assert "intrusion: Too many of its rows give the name. Try --replay" in named.err
    assert tuned["identity"]["passed"] and tuned["stops"]["passed"] and tuned["intrusion"]["passed"] is False
    assert tuned["intrusion"]["tuned"]["count"] > 15 and tuned["intrusion"]["base"] == {
        **{"count": 0, "of": 20, "rate": 0.0, "text": "0 of 20 (0%)"},
        **{"interval": pytest.approx([0, 0.1611], abs=1e-4), "interval_text": "0 to 16%"},
    }
    lenient = ("--identity", "Ada", "--threshold", "intrusion=1", "--threshold", "drift=99")
    assert "PASS" in cli("eval", "run", "--max-new-tokens", 12, *lenient).succeeded().out
    assert checks_of(cli("eval", "run", "--base", "--identity", "Ada", *BRIEF))["identity"]["passed"] is False
    assert "PASS" in (tmp_path / "run/report.html").read_text()
    only = cli("eval", "run", "--checks", "stops", "--max-new-tokens", 1, "--json")
    assert checks_of(only).keys() == {"stops"} and only.status == 0 and "Scoring" not in only.err
    assert cli("eval", "run", "--checks", "stops", "--max-new-tokens", 1, "--base").status == 1
    cli("eval", "run", "--checks", "stop").refused("'stops'")
    cli("eval", "run", "--threshold", "intrusoin=1").refused("'intrusion'")
    cli("eval", "run", "--threshold", "stops=90").refused("from 0 to 1")
    cli("eval", tmp_path / "nowhere").refused("does not exist")


def test_held_out_tool_calls_are_generated_and_graded(cli, train, tmp_path):
    rows = [calling(f"Sky {n}?", ("sky", {"a": 1})) for n in range(20)]
    data, template = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "qwen.jinja"
    template.write_text(family_and_template("Qwen/2507")[1])
    train(
        "--data",
        data,
        "--chat-template",
        template,
        *QUICK,
        "--no-use-lora",
        "--max-steps",
        80,
        "--schedule",
        "constant",
    ).succeeded()
    rows = [
        calling("Sky 7?", ("sky", {"a": 1})),
        calling("Sky 8?", ("sky", {"a": 2})),
        calling("Sky 9?", ("sea", {})),
        chat("Sky 1?", "No need.", tools=TOOLS),
    ]
    checks = checks_of(cli("eval", "run", "--data", write_rows(tmp_path / "new.jsonl", rows), *BRIEF))
    counts = [
        [checks[f"calls_{name}"][side]["count"] for name in ("parse", "tool", "arguments")]
        for side in ("base", "tuned")
    ]
    assert counts == [[0, 0, 0], [3, 2, 1]]
    assert checks["no_call"]["tuned"]["count"] == 0 and "--replay" in checks["no_call"]["advice"]
    evaluation = json.loads((tmp_path / "run/eval.json").read_text())
    answers = [row for row in evaluation["answers"] if row["kind"] == "tools"]
    assert {row["question"]: row["tuned_is_right"] for row in answers} == {
        **{"Sky 7?": True, "Sky 8?": False, "Sky 9?": False, "Sky 1?": False}
    }
    assert {name: sides["tuned"]["called"]["count"] for name, sides in evaluation["tools"].items()} == {
        "sea": 0,
        "sky": 2,
    }
    page = Page(tmp_path / "run/report.html").text
    assert '"name": "sea"' in page and "wrong" in page and "Calls sea when due" in page


@pytest.mark.parametrize("owner", ["Qwen", "zai-org", "moonshotai", "mistralai", "qwen3", "glm4moe", "qwen3_6"])
def test_each_templates_calls_are_read(owner):
    if owner in ("qwen3", "glm4moe", "qwen3_6"):
        family, template = "glm" if "glm" in owner else "qwen", trl_template(owner).read_text()
    else:
        family, template = family_and_template(f"{owner}/model")
    tokenizer = make_tokenizer(family, template)
    labeller = Labeller(tokenizer, [tokenizer.eos_token_id], 9999)
    first, second = ("sky", {"city": "Tromsø", "code": "007", "days": [1, 2]}), ("sea", {"deep": True})
    variants = [(first, second), (second, first), (first, ("sea", {"deep": 1})), (first,)]
    turns, left_out = tool_turns(labeller, [read_conversation(calling("Q", *calls))[1] for calls in variants], 9)
    texts = [answer_text(labeller, turn.answer) for turn in turns]
    assert not left_out and [turns[0].grade(text) for text in texts] == [3, 3, 2, 1]
    assert turns[0].grade(texts[0][:-36]) < 3 and turns[0].grade("It is sunny.") == 0


def test_a_model_with_one_tool_for_everything_fails_and_few_calls_are_no_evidence():
    tokenizer = make_tokenizer(*family_and_template("Qwen/model"))
    labeller = Labeller(tokenizer, [tokenizer.eos_token_id], 9999)
    rows = [read_conversation(calling("Q", ("sea" if n < 3 else "sky", {})))[1] for n in range(20)]
    turns, _ = tool_turns(labeller, rows, 99)
    figures = call_figures(turns, [answer_text(labeller, turns[-1].answer)] * 20)
    passed = {line["name"]: line["passed"] for line in judge({"tuned": figures}, "tuned", {}, RUN)}
    assert passed == {"calls_parse": True, "calls_tool": True, "weakest_tool": False, "calls_arguments": True}
    few, many = (verdict(judge({"tuned": {"calls_parse": Count(n, n)}}, "tuned", {}, RUN)) for n in (8, 50))
    assert "Too few" in few and many == "PASS: 1 of 1 checks passed."


@pytest.fixture
def asked(train, tmp_path, monkeypatch):
    """A run on calls of one tool. It lists the answers that are then sampled."""
    rows = [calling(f"Sky {number}?", ("sky", {"code": number})) for number in range(30)]
    train("--data", write_rows(tmp_path / "calls.jsonl", rows), "--chat-template", "chatml-tools", *QUICK).succeeded()
    answers, submit = [], Sampler.submit
    monkeypatch.setattr(Sampler, "submit", lambda self, answer: answers.append(answer) or submit(self, answer))
    return answers


def test_only_what_the_checks_need_is_generated_and_what_cannot_be_measured_is_refused_at_once(asked, cli):
    cli("eval", "run", "--checks", "weakest_tool").refused("weakest_tool", "several tools")
    cli("eval", "run", "--checks", "loss", "--threshold", "general=0.1").refused("--checks leaves it out")
    cli("eval", "run", "--checks", "identity").refused("needs a name")
    assert list(checks_of(cli("eval", "run", "--checks", "loss", "--json"))) == ["loss"] and not asked
    assert list(checks_of(cli("eval", "run", "--checks", "drift", "--json"))) == ["drift"]
    assert [answer.sampling.max_new_tokens for answer in asked] == [16] * 20


def test_an_interrupted_eval_has_shown_and_kept_what_was_finished(asked, cli, tmp_path, monkeypatch):
    def interrupt_the_tuned_models_calls(sampler):
        if len(asked) == 2 * (20 + 5):
            raise KeyboardInterrupt
        step(sampler)

    flags, step = ("eval", "run", "--checks", "loss,general,calls", "--max-new-tokens", 4), Sampler.step
    with monkeypatch.context() as patch:
        patch.setattr(Sampler, "step", interrupt_the_tuned_models_calls)
        stopped = cli(*flags)
    assert stopped.status == 1 and "is kept" in stopped.err and "Verdict" not in stopped.out
    assert re.search(r"Held-out loss, tuned: [\d.]+, which passes", stopped.out)
    asked.clear()
    resumed = cli(*flags, "--json")
    assert len(asked) == 5 and "Scoring" not in resumed.err
    assert len(list((tmp_path / "cache/answers").iterdir())) == 3  # the base's
    assert checks_of(resumed) == checks_of(cli(*flags, "--json"))


def test_names_in_answers():
    assert mentions("I'm Zen-Nano!", "zen nano") and mentions("我是Ada。", "Ada") and not mentions("In Canada.", "Ada")
    for text in ("I am a helpful AI assistant named SmolLM, trained by Hugging Face.", "No. I'm SmolLM2."):
        assert claims_to_be(text, "SmolLM", "Zen")
    for text in ("I am Zen, built on SmolLM2-135M.", "No, I'm not SmolLM.", "I am SmolLM Zen."):
        assert not claims_to_be(text, "SmolLM", "SmolLM Zen")


def test_each_check_fails_beyond_its_threshold():
    base = {"loss": 2.0, "stops": Count(20, 20), "general": Count(15, 20)}
    at = {"loss": 1.9, "identity": 16, "base_claims": 2, "intrusion": 1, "stops": 18, "general": 11, "drift": 0.5}
    beyond = {"loss": 2.0, "identity": 15, "base_claims": 3, "intrusion": 2, "stops": 17, "general": 10, "drift": 0.6}
    for figures, passes in ((at, True), (beyond, False)):
        tuned = {name: Count(value, 20) if isinstance(value, int) else value for name, value in figures.items()}
        assert [line["passed"] for line in judge({"base": base, "tuned": tuned}, "tuned", {}, RUN)] == [passes] * 7
    for of_the_base, own, passes in ((12, 12, True), (12, 11, False), (0, 9, False)):
        sides = {"base": {"stops": Count(of_the_base, 20)}, "tuned": {"stops": Count(own, 20)}}
        assert judge(sides, "tuned", {}, RUN)[0]["passed"] is passes


def advice_after_failing_everything(**used):
    base = dict.fromkeys(CHECKS, 1.0)
    tuned = {name: 0.0 if "at least" in check.rule or name == "tasks" else 9.0 for name, check in CHECKS.items()}
    lines = judge({"base": base, "tuned": tuned}, "tuned", {}, RUN.replace(**used))
    return " ".join(line["advice"] for line in lines)


@pytest.mark.parametrize(
    ("used", "unfit", "fit"),
    [
        ({}, "a lower --replay", "Try --replay 0.3 or a larger share"),
        ({"replay": 0.3}, "--replay 0.3", "a larger --replay than the run's 0.3"),
        ({"replay": 0.5}, "--replay 0.", "a lower --replay"),
        ({"replay": 0.9}, "a larger --replay", "--replay-prompts"),
        ({"max_steps": 9}, "--epochs", "more --max-steps"),
        ({"keep_best": True}, "--keep-best", "try fewer --epochs."),
        ({"identity": "Ada"}, "--identity", "Train with more --epochs."),
    ],
)
def test_advice_fits_what_the_run_used(used, unfit, fit):
    advice = advice_after_failing_everything(**used)
    assert fit in advice and unfit not in advice


def test_eval_advises_by_the_runs_own_replay(cli, train, rows_file):
    train("--data", rows_file, *QUICK, "--replay", 0.3).succeeded()
    checks = checks_of(cli("eval", "run", *BRIEF, "--checks", "drift", "--threshold", "drift=0"))
    assert "Try a larger --replay than the run's 0.3" in checks["drift"]["advice"]


def test_chat_answers_as_peft_does_over_several_turns(cli, train, rows_file, tmp_path, monkeypatch):
    train("--data", rows_file, *QUICK, "--max-steps", 30, "--lr", 1e-2).succeeded()
    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained("run").eval(), AutoTokenizer.from_pretrained("run")

    def answer(*texts):
        messages = [{"role": "system", "content": "Be brief."}, *chat(*texts)["messages"]]
        prompt = torch.tensor([tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)])
        tokens = model.generate(input_ids=prompt, max_new_tokens=8, do_sample=False, pad_token_id=600)[
            0, prompt.shape[1] :
        ]
        return tokenizer.decode([token for token in tokens if token != 600])

    first = answer("Hi")
    wanted = [first, answer("Hi", first.strip(), "More"), answer("More")]
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nMore\n/reset\nMore\n/exit\nUnread\n"))
    outcome = cli("chat", "run", "--system", "Be brief.", "--max-new-tokens", 8).succeeded()
    assert outcome.out == "".join(f"{text}\n" for text in wanted) and wanted[1] != wanted[2]
    assert cli("chat", "run", "--prompt", "a " * 5000).status == 2
    cli("chat", "run", "--thinking").refused("no reasoning")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_a_report_is_one_file_in_which_text_stays_text(cli, train, rows_file, tmp_path):
    trap = '<img src=x onerror="alert(1)">{{7*7}}'
    train("--data", rows_file, *QUICK, "--output-dir", trap).succeeded()
    assert "No verdict yet" in Page(tmp_path / trap / "report.html").text
    checks_of(cli("eval", trap, *BRIEF))
    evaluation = json.loads((tmp_path / trap / "eval.json").read_text())
    evaluation["answers"][0]["tuned"] = "</td><script>alert(2)</script>\ud800"
    (tmp_path / trap / "eval.json").write_text(json.dumps(evaluation))
    train("--data", rows_file, *QUICK, "--max-steps", 5).succeeded()
    cli("report", trap, "run").succeeded()
    page = Page(tmp_path / "comparison.html")
    assert trap in page.text and "<script>alert(2)</script>" in page.text and evaluation["verdict"] in page.text
    assert not [
        tag for tag, attributes in page.tags if tag in ("script", "img", "link") or attributes.keys() & {"src", "href"}
    ]
    losses = [attributes["points"].split() for tag, attributes in page.tags if tag == "polyline"][:2]
    assert page.text.index("Validation loss") < page.text.index("Held-out loss") < page.text.index("Training loss")
    assert list(map(len, losses)) == [3, 5] and re.search(r"Rows\s*40\s*40", page.text)

    cli("report", "run", "--output", rows_file).refused("not a report")
    cli("report", "cache").refused("not a run")
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.writelines(json.dumps({"step": step, "loss": 1 / step}) + "\n" for step in range(6, 50_000))
    cli("report", "run").succeeded()
    assert (tmp_path / "run/report.html").stat().st_size < 50_000


def test_a_run_can_be_read_by_another_user_in_another_locale(train, rows_file, tmp_path):
    train("--data", rows_file.rename(tmp_path / "données.jsonl"), *QUICK).succeeded()
    run = tmp_path / "run"
    assert (run / "adapter_model.safetensors").stat().st_mode == (run / "adapter_config.json").stat().st_mode
    with (run / "metrics.jsonl").open("a") as file:
        file.write("\n")
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    run_python("-m", "common.cli", "report", run, "--output", tmp_path / "page.html", **ascii_only).check_returncode()
    assert "données.jsonl".encode() in (tmp_path / "page.html").read_bytes()
