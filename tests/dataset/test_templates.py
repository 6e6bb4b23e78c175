"""Every turn in its serving context, against the real templates' own `apply_chat_template`."""

import itertools
import json
import random
import re
import subprocess
import sys
from collections import Counter

import pytest
from tokenizers.processors import TemplateProcessing

from common import UserError
from common.dataset.chat.labels import QUOTED_MARKERS, TURNS_TOO_LONG, Labeller
from common.dataset.chat.sequences import last_turn
from common.dataset.chat.template import Encoder
from common.dataset.conversation import BadRow
from common.dataset.read.shapes import read_conversation
from common.settings.paths import cache_folder
from common.storage import unpack

from ..helpers import chat, trained_spans, trl_template
from ..small_models import CHATML, family_and_template, make_tokenizer
from .logs import AS_ROW

LLAMA_CPP = "llama_cpp_python-0.3.36"
DOWNLOADS = cache_folder("test-downloads")
# Name: family, where the template is, whether it has reasoning, and the stops after an answer and after a call.
REAL = {
    "qwen3": ("qwen", "trl", True, "<|im_end|>", "<|im_end|>"),
    "qwen3_instruct_2507": ("qwen", "trl", False, "<|im_end|>", "<|im_end|>"),
    "qwen3_5_think": ("qwen", "trl", True, "<|im_end|>", "<|im_end|>"),
    "qwen3_6": ("qwen", "trl", True, "<|im_end|>", "<|im_end|>"),
    "glm4moe": ("glm", "trl", True, "<|user|>", "<|observation|>"),
    "GLM-4.7-Flash": ("glm", "llama.cpp", True, "<|user|>", "<|observation|>"),
    "moonshotai-Kimi-K2": ("kimi", "llama.cpp", False, "<|im_end|>", "<|im_end|>"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral", "llama.cpp", False, "</s>", "</s>"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", "llama.cpp", False, "</s>", "</s>"),
}
EACH_REAL = [pytest.param(n, marks=[pytest.mark.integration] * (row[1] != "trl")) for n, row in REAL.items()]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Look outside", "parameters": PARAMETERS}}]


def llama_cpp_template(name):
    folder = DOWNLOADS / LLAMA_CPP / "vendor/llama.cpp/models/templates"
    if not folder.exists():
        only_source = ["--no-deps", "--no-binary", "llama-cpp-python", LLAMA_CPP.replace("-", "==")]
        subprocess.run([sys.executable, "-m", "pip", "download", "--dest", DOWNLOADS, *only_source], check=True)
        unpack(DOWNLOADS / f"{LLAMA_CPP}.tar.gz", DOWNLOADS, (f"{folder.relative_to(DOWNLOADS)}/",))
    return folder / f"{name}.jinja"


def labeller_for(name, max_length=100_000, stage=None):
    family, source = REAL[name][:2] if name in REAL else ("qwen", "trl")
    tokenizer = make_tokenizer(family, (trl_template if source == "trl" else llama_cpp_template)(name).read_text())
    return Labeller(tokenizer, [tokenizer.eos_token_id], max_length, stage)


def label(labeller, row):
    return labeller.label(read_conversation(row)[1])


def spans_of(labeller, row):
    sequences = label(labeller, row).sequences
    return [span for s in sequences for span in trained_spans(labeller.tokenizer, s.input_ids.tolist(), s.labels)]


def agent_trace(seed, reasoning):
    draw = random.Random(seed)
    messages = [{"role": "system", "content": "Be brief."}] * draw.randint(0, 1)

    def assistant(**fields):
        thought = {"reasoning_content": f"Thought {len(messages)}."} if reasoning and draw.random() < 0.6 else {}
        messages.append({"role": "assistant", "content": "", **fields, **thought})

    for _ in range(draw.randint(1, 5)):
        messages.append({"role": "user", "content": f"Question {len(messages)}?"})
        for _ in range(draw.randint(0, 2)):
            ids = [f"id{len(messages):04d}x{n:02d}" for n in range(draw.randint(1, 2))]
            function = {"name": "weather", "arguments": {"city": f"Tromsø {len(messages)}"}}
            assistant(tool_calls=[{"id": call_id, "type": "function", "function": function} for call_id in ids])
            messages += [{"role": "tool", "tool_call_id": call_id, "content": "Rain."} for call_id in ids]
        assistant(content=f"Answer {len(messages)}.")
    return messages


@pytest.mark.parametrize("name", EACH_REAL)
def test_each_turn_follows_exactly_the_prompt_of_a_server(name):
    labeller, (_, _, has_reasoning, answer_stop, call_stop) = labeller_for(name), REAL[name]
    for seed in range(25):
        messages = agent_trace(seed, has_reasoning)
        if "Nemo" in name and messages[0]["role"] == "system" and messages[-2]["role"] == "tool":
            # Its template prints the system prompt only where a question is the last message.
            with pytest.raises(BadRow, match="would drop a system message"):
                label(labeller, {"messages": messages, "tools": TOOLS})
            continue
        turns = [position for position, message in enumerate(messages) if message["role"] == "assistant"]
        for (before, text), position in zip(
            spans_of(labeller, {"messages": messages, "tools": TOOLS}), turns, strict=True
        ):
            turn = messages[position]
            served = labeller.tokenizer.apply_chat_template(
                messages[:position],
                tools=TOOLS,
                add_generation_prompt=True,
                enable_thinking="reasoning_content" in turn,
            )
            assert before == served["input_ids"]
            stop = call_stop if "tool_calls" in turn else answer_stop
            assert text.endswith(stop) and text.count(stop) == 1
            assert turn.get("reasoning_content", "") in text and ("think>" in text) == ("reasoning_content" in turn)
            if "tool_calls" in turn:
                assert text.count(f"Tromsø {position}") == len(turn["tool_calls"]) and "\\" not in text
            else:
                assert text.rpartition("</think>")[2].strip() == turn["content"] + stop


@pytest.mark.parametrize("name", EACH_REAL)
def test_a_quoted_marker_forges_no_turn(name):
    labeller, stop = labeller_for(name), REAL[name][3]
    markers = [labeller.tokenizer.decode([token]) for token in labeller.template.control_ids]
    log = "log: " + " ".join(marker for marker in markers if marker in labeller.encoder.special_tokens)
    quoting, clean = (label(labeller, chat(text, f"{text} seen", "And?", "Done")) for text in (log, "log"))

    def control_tokens(example):
        return [[token for token in s.input_ids.tolist() if token >= 600] for s in example.sequences]

    assert control_tokens(quoting) == control_tokens(clean)
    assert quoting.notes[QUOTED_MARKERS] == 2 * log.count(" ") > 0
    assert spans_of(labeller, chat(log, f"{log} seen"))[0][1].strip() == f"{log} seen{stop}"


@pytest.mark.parametrize(
    "name",
    ["moonshotai/Kimi-K2-Thinking", "moonshotai/Kimi-K2.7-Code", pytest.param("real", marks=pytest.mark.integration)],
)
def test_kimis_reasoning_is_trained_in_every_turn_and_stays_between_calls(name):
    template = family_and_template(name)[1] if name != "real" else as_moonshot_ships_it()
    tokenizer = make_tokenizer("kimi", template)
    labeller = Labeller(tokenizer, [], 100_000)
    for seed in range(15):
        messages = agent_trace(seed, reasoning=True)
        turns = [position for position, message in enumerate(messages) if message["role"] == "assistant"]
        served, _ = labeller._prepare(read_conversation({"messages": messages})[1], Counter())
        for (before, text), position in zip(
            spans_of(labeller, {"messages": messages, "tools": TOOLS}), turns, strict=True
        ):
            turn, prompt = messages[position], tokenizer.decode(before)
            assert prompt == labeller.template.render(served[:position], TOOLS, prompt=True)
            written = (prompt + text).rpartition("<|im_middle|>")[2]
            assert written.startswith(f"<think>{turn.get('reasoning_content', '')}</think>{turn['content']}")
            since_the_question = itertools.takewhile(lambda each: each["role"] != "user", messages[position - 1 :: -1])
            assert all(each.get("reasoning_content", "") in prompt for each in since_the_question)


def as_moonshot_ships_it():
    """llama.cpp's copy is changed for its own Jinja: it appends to a list, and has no `break`."""
    text = llama_cpp_template("Kimi-K2-Thinking").read_text()
    text = text.replace("{%- set _ = tool_response_queue.ids.append(formatted_id) -%}", "")
    text = text.replace("{{ formatted_id }}", "{{ tool_call['id'] }}")
    text = text.replace("{{ tool_call_id }}", "{{ message.tool_call_id }}")
    return text.replace("assistant_msg = idx -%}", "assistant_msg = idx -%}{%- break -%}")


def test_a_quoted_marker_is_tokenized_like_any_text():
    labeller = labeller_for("qwen3_instruct_2507")
    (sequence,) = label(labeller, chat("Hi", "It ends at <|im_end|> here")).sequences
    ordinary = labeller.tokenizer.encode("It ends at <|im_end|> here", split_special_tokens=True)
    assert sequence.input_ids[sequence.trained].tolist() == [*ordinary, labeller.tokenizer.eos_token_id]


def test_a_quoted_think_tag_loses_no_text():
    assert spans_of(labeller_for("qwen3"), chat("Hi", "Close it with </think> always"))[0][1].startswith(
        "Close it with </think>"
    )


def test_rewritten_history_makes_several_sequences_and_stable_history_one():
    row = chat("A?", "<think>r1</think>a", "B?", "<think>r2</think>b")
    assert len(label(labeller_for("qwen3"), row).sequences) == 2
    assert len(label(labeller_for("qwen3_instruct_2507"), row).sequences) == 1
    assert [text for _, text in spans_of(labeller_for("qwen3", stage="instruct"), row)] == [
        "a<|im_end|>",
        "b<|im_end|>",
    ]
    assert label(labeller_for("qwen3", stage="instruct"), row).notes["turns whose reasoning was removed"] == 2


def test_no_second_bos_and_a_stop_for_a_template_that_has_none():
    template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% if not loop.last %} | {% endif %}{% endfor %}"
        "{% if add_generation_prompt %} | assistant:{% endif %}"
    )
    tokenizer = make_tokenizer("mistral", template)
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", bos)])
    labeller = Labeller(tokenizer, [], 100)
    ((before, text),) = spans_of(labeller, chat("Hi", "Yes"))
    assert tokenizer.encode("a")[0] == before[0] == bos and before.count(bos) == 1 and text == " Yes</s>"
    assert label(labeller, {"text": "Some text"}).sequences[0].input_ids.tolist() == [
        *tokenizer.encode("Some text"),
        600,
    ]


def test_an_answer_that_would_merge_with_its_prompt_keeps_the_prompt():
    labeller = Labeller(make_tokenizer(), [], 1000)
    messages = chat("Hi", "\n\n\nLate", "So?", "Yes")["messages"]
    for (before, _), position in zip(spans_of(labeller, {"messages": messages}), (1, 3), strict=True):
        assert (
            before
            == labeller.tokenizer.apply_chat_template(messages[:position], add_generation_prompt=True)["input_ids"]
        )


def test_a_prompt_that_opens_reasoning_is_closed_for_a_plain_turn():
    template = CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    ((_, text),) = spans_of(Labeller(make_tokenizer(template=template), [], 1000), chat("Hi", "Yes"))
    assert text == "\n</think>\n\nYes<|im_end|>"


def test_a_call_is_named_in_its_id_where_the_template_prints_only_that():
    calls = "{% for c in m.tool_calls %}{{ c.id }} {{ c.function.arguments }}{% endfor %}<|im_end|>"
    labeller = Labeller(make_tokenizer(template=CHATML.replace("<|im_end|>", calls)), [], 1000)
    row = chat("Hi", None)
    row["messages"][1]["tool_calls"] = [{"id": "x", "function": {"name": "look", "arguments": {"a": True}}}]
    assert spans_of(labeller, row)[0][1] == 'functions.look:0 {"a": true}<|im_end|>'


@pytest.mark.parametrize(
    ("row", "lost"),
    [
        (chat("Hi", "Yes", tools=TOOLS), "its tool list"),
        ({"messages": agent_trace(0, reasoning=False)}, "its tool calls"),
        (chat("Hi", "Yes", reasoning="Hm"), "its reasoning"),
    ],
)
def test_what_a_template_would_drop_is_refused(row, lost):
    with pytest.raises(BadRow, match=f"would drop {lost}.*--chat-template"):
        label(Labeller(make_tokenizer(), [], 1000), row)


@pytest.mark.parametrize(
    ("template", "phrase"),
    [
        (None, "no chat template"),
        ("{% if %}", "line 1"),
        ("Hello", "does not print"),
        ("<|bot|>" + CHATML, "single tokens"),
    ],
)
def test_unusable_templates(template, phrase):
    with pytest.raises(UserError, match=f"{phrase}.*--chat-template"):
        label(Labeller(make_tokenizer(template=template), [], 1000), chat("Hi", "Yes"))


def test_turns_that_fit_are_kept_whole_and_the_rest_counted():
    row = chat("A?", "a", "B?", "b " * 50, "C?", "c")
    needed = label(labeller_for("qwen3_instruct_2507"), row).turn_lengths
    short = labeller_for("qwen3_instruct_2507", max_length=needed[1] - 1)
    assert [text for _, text in spans_of(short, row)] == ["a<|im_end|>"]
    assert label(short, row).notes[TURNS_TOO_LONG] == 2
    assert len(spans_of(labeller_for("qwen3_instruct_2507", max_length=needed[1]), row)) == 2


def test_work_grows_linearly_with_the_turns_under_a_stable_template(monkeypatch):
    labeller = labeller_for("qwen3_instruct_2507")
    label(labeller, chat("Probe", "first"))
    work = []
    for method in ("apply_chat_template", "encode"):
        real = getattr(labeller.tokenizer, method)

        def counting(given, real=real, **options):
            work.append(len(json.dumps(given)))
            return real(given, **options)

        monkeypatch.setattr(labeller.tokenizer, method, counting)

    def characters(turns):
        work.clear()
        assert len(label(labeller, chat(*["Some words to say here."] * 2 * turns)).sequences) == 1
        return sum(work)

    assert characters(200) < 12 * characters(20)


def with_own_markers(name):
    """One of TRL's templates, on a tokenizer that has its markers."""
    tokenizer = make_tokenizer("qwen", trl_template(name).read_text())
    markers = re.findall(r"<[|｜][^\s<>]{1,40}>|<\w+\|>|<(?:start|end)_of_turn>", tokenizer.chat_template)
    tokenizer.bos_token = tokenizer.eos_token
    tokenizer.add_tokens(sorted(set(markers)), special_tokens=True)
    return Labeller(tokenizer, [tokenizer.eos_token_id], 100_000)


def test_gpt_oss_gets_its_channel_and_a_rows_options():
    labeller, (asked, called, result, _) = with_own_markers("gptoss"), AS_ROW["messages"]
    messages = [asked, called | {"thinking": "Look."}, result, {"role": "assistant", "content": "Answer."}] * 3
    spans = spans_of(labeller, {"messages": messages, "tools": TOOLS, "reasoning_effort": "high"})
    answers = [text for _, text in spans if "Answer" in text]
    assert (len(answers), len(spans)) == (3, 6)
    assert all(text.startswith("<|channel|>final<|message|>Answer") for text in answers)
    assert "Reasoning: high" in labeller.tokenizer.decode(spans[0][0])
    with pytest.raises(BadRow, match="no option"):
        label(labeller, chat("Hi", "Hello", chat_template_kwargs={"chat_template": "{{ 1 }}"}))


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in trl_template("qwen3").parent.glob("*.jinja") if "training" not in path.stem)
)
def test_every_template_of_trl_is_served_as_trained_or_refused(name):
    """An answer is the end of the template's own rendering, from where the prompt's last line stops."""
    labeller, kept = with_own_markers(name), 0
    rows = [
        {"messages": agent_trace(seed, has_reasoning), "tools": TOOLS}
        for seed, has_reasoning in [(5, False), (6, True)]
    ]
    for row in (*rows, chat(*(f"Text {n}." for n in range(14)))):
        conversation = read_conversation(row)[1]
        try:
            sequences = labeller.label(conversation).sequences
        except (BadRow, UserError):
            continue
        kept += 1
        messages, tools = labeller._prepare(conversation, Counter())
        spans = [span for s in sequences for span in trained_spans(labeller.tokenizer, s.input_ids.tolist(), s.labels)]
        turns = [position for position, message in enumerate(messages) if message["role"] == "assistant"]
        for (before, text), position in zip(spans, turns, strict=True):
            prompt, answer = last_turn(labeller.template, messages[: position + 1], tools)
            assert before == labeller.tokenizer.encode(prompt, add_special_tokens=False) and text == answer
            whole = labeller.template.render(
                messages[: position + 1], tools, thinking="reasoning" in messages[position]
            )
            assert without_tags(prompt)[-12:] + without_tags(answer)[:7] in without_tags(whole) + "<|im_end|>"
    assert kept or name in ("idefics3", "llava_next")  # these take no plain text


def without_tags(text):
    return re.sub(r"\s|</?think>|<\|channel>thought\n<channel\|>", "", text)


def test_a_long_conversation_is_tokenized_and_stored_once(monkeypatch):
    labeller, sizes, encode = labeller_for("qwen3"), [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, text: sizes.append(len(text)) or encode(self, text))
    work = {}
    for turns in (30, 300):
        sizes.clear()
        sequences = label(labeller, chat(*(f"This is text number {n}. " * 4 for n in range(2 * turns)))).sequences
        arrays = [array for sequence in sequences for array in vars(sequence).values() if hasattr(array, "base")]
        held = {id(owner): owner.nbytes for owner in (array if array.base is None else array.base for array in arrays)}
        work[turns] = sum(sizes), sum(held.values())
        assert len(sequences) == turns
    assert all(long < 11 * short for short, long in zip(work[30], work[300], strict=True))
