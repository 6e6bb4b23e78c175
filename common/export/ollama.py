"""An Ollama Modelfile. Ollama reads no Jinja, so its Go template is put together from what the run's template prints.

A conversation is an opening, then messages with a fixed text between each pair of kinds. Those texts are found by
rendering marked messages, and count only if they then add up to the real prompts of a longer conversation.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import hub
from ..dataset.conversation import BadRow
from ..dataset.template import ChatTemplate
from ..serving.result import Result
from .options import Findings

_SAMPLING = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "repetition_penalty": "repeat_penalty"}
_PLAIN = ["user", "assistant", "user", "assistant", "user"]
_WITH_TOOLS = ["user", "call", "tool", "tool", "assistant", "user", "assistant", "user", "call", "tool", "call", "tool"]
_MARK = re.compile(r"(Zq[A-Za-z]+\d*Qz)")


def modelfile(result: Result, file_name: str, findings: Findings) -> str:
    labeller, lines = result.labeller, [f"FROM ./{file_name}"]
    if result.is_chat_model:
        # Ollama adds this token itself.
        start = labeller.tokenizer.decode(labeller.text_ids(""))
        if (template := go_template(labeller.template, start)) is None:
            findings.add("Ollama cannot follow this chat template, so the Modelfile has none. Use llama-server.", True)
        else:
            lines.append(f'TEMPLATE """{template}"""')
            if ".Tools" not in template and "ZqListed0Qz" in _try(labeller.template, _messages(["user"]), _tools(1)):
                findings.add("Ollama cannot follow this template's tool calls. For tools, use llama-server.", True)
    stops = labeller.tokenizer.convert_ids_to_tokens(result.stop_ids)
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if not re.search(r'["\n]', stop)]
    asked = hub.load_generation_config(result.model_path("tuned"), result.config("tuned")).to_diff_dict()
    asked = {"repetition_penalty": 1.0} | asked  # Ollama's own default punishes the repetition in code and JSON
    lines += [f"PARAMETER {theirs} {float(asked[ours]):g}" for ours, theirs in _SAMPLING.items() if asked.get(ours)]
    lines.append(f"PARAMETER num_ctx {min(max(result.settings.max_seq_length, 4096), result.context or 2**31)}")
    return "\n".join(lines) + "\n"


def go_template(template: ChatTemplate, start: str = "") -> str | None:
    for with_tools in (True, False):
        try:
            pieces = _Pieces(template, with_tools)
            if pieces.add_up():
                return pieces.in_go(start)
        except (BadRow, LookupError, ValueError):
            continue  # the template has no such fixed texts
    return None


@dataclass
class _Pieces:
    template: ChatTemplate
    with_tools: bool
    openings: dict[tuple[bool, bool], str] = field(
        default_factory=dict
    )  # by whether there is a system prompt, and tools
    between: dict[tuple[str, str], str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        takes_system = "ZqSystemQz" in _try(self.template, _messages(["user"], system=True), None)
        for system in (False, True)[: 1 + takes_system]:
            for tools in (False, True)[: 1 + self.with_tools]:
                text = self._render(["user"], system, tools)
                self.openings[system, tools] = text[: text.index("ZqText0Qz")]
        kinds = _WITH_TOOLS if self.with_tools else _PLAIN
        for length, kind in enumerate(kinds, 1):
            if kind in ("user", "tool"):
                self._learn(kinds[:length])
        if self.with_tools:
            self._learn_lists()

    def add_up(self) -> bool:
        kinds = (_WITH_TOOLS + ["assistant"] if self.with_tools else []) + _PLAIN
        return all(
            self._render(kinds[:length], *case) == self.openings[case] + self._assemble(kinds[:length])
            for case in self.openings
            for length, kind in enumerate(kinds, 1)
            if kind in ("user", "tool") and (case[1] or not self.with_tools or length == 1)
        )

    def in_go(self, start: str) -> str:
        def opening(system: bool) -> str:
            texts = [
                self._opening_in_go(self.openings[system, tools].removeprefix(start))
                for tools in (False, True)[: 1 + self.with_tools]
            ]
            return (
                f"{{{{ if .Tools }}}}{texts[1]}{{{{ else }}}}{texts[0]}{{{{ end }}}}" if self.with_tools else texts[0]
            )

        def joints(following: str, test: str) -> str:
            texts = {before: text for (before, after), text in self.between.items() if after == following}
            cases = "".join(
                f'{{{{ if eq $last "{before}" }}}}{_literal(text)}{{{{ end }}}}'
                for before, text in texts.items()
                if text
            )
            return f"{{{{ if {test} }}}}{cases}{{{{ end }}}}"

        has_system = (True, False) in self.openings
        text = (
            f"{{{{ if .System }}}}{opening(True)}{{{{ else }}}}{opening(False)}{{{{ end }}}}"
            if has_system
            else opening(False)
        )
        text += '{{ $last := "" }}{{ range .Messages }}{{ if ne .Role "system" }}'
        text += "".join(
            joints(role, f'eq .Role "{role}"') for role in ("user", "assistant", "tool")[: 2 + self.with_tools]
        )
        text += "{{ .Content }}{{ $last = .Role }}"
        if self.with_tools:
            before_name, before_arguments, after_arguments = map(_literal, self._call)
            call = (
                f"{before_name}{{{{ .Function.Name }}}}{before_arguments}{{{{ .Function.Arguments }}}}{after_arguments}"
            )
            text += f"{{{{ if .ToolCalls }}}}{{{{ if .Content }}}}{_literal(self._after_text)}{{{{ end }}}}"
            text += (
                f"{{{{ range $n, $_ := .ToolCalls }}}}{{{{ if $n }}}}{_literal(self._between_calls)}{{{{ end }}}}{call}"
            )
            text += "{{ end }}{{ end }}"
        return text + "{{ end }}{{ end }}" + joints("end", "true")

    def _render(self, kinds: Sequence[str], system: bool = False, tools: bool = False) -> str:
        return self.template.render(_messages(kinds, system), _tools(2) if tools else None, prompt=True)

    def _learn(self, kinds: Sequence[str]) -> None:
        """A message with calls counts as an assistant's, so here each is given a text and no call."""
        roles = ["assistant" if kind == "call" else kind for kind in kinds]
        text = self._render(roles, tools=self.with_tools)
        joints = _MARK.split(text[text.index("ZqText0Qz") :])[2::2]
        for pair, joint in zip(zip(roles, [*roles[1:], "end"], strict=True), joints, strict=True):
            self.between.setdefault(pair, joint)

    def _learn_lists(self) -> None:
        first, second = (json.dumps(tool) for tool in _tools(2))
        listed = self.openings[False, True]
        self._between_tools = listed[listed.index(first) + len(first) : listed.index(second)]

        def calls(count: int, content: str) -> list[str]:
            messages = _messages(["user", "call", "tool"])
            messages[1] |= {"content": content, "tool_calls": messages[1]["tool_calls"] * count}
            text = self.template.render(messages, _tools(2), prompt=True)
            text = text[text.index("ZqText0Qz") : text.index("ZqText2Qz")].removeprefix("ZqText0Qz")
            text = text.removeprefix(self.between["user", "assistant"] + content).removesuffix(
                self.between["assistant", "tool"]
            )
            return re.split(r'ZqCalledQz|\{"key": 1\}', text)

        opening, middle, closing = self._call = calls(1, "")
        self._after_text = calls(1, "ZqSaidQz")[0].removesuffix(opening)
        self._between_calls = calls(2, "")[2].removeprefix(closing).removesuffix(opening)
        if "call0" in opening + middle + closing:
            raise ValueError("the template prints a call's id")

    def _assemble(self, kinds: Sequence[str]) -> str:
        roles, text = ["assistant" if kind == "call" else kind for kind in kinds], ""
        for number, pair in enumerate(zip(roles, [*roles[1:], "end"], strict=True)):
            is_call = kinds[number] == "call"
            text += "ZqCalledQz".join(self._call[:2]) + '{"key": 1}' + self._call[2] if is_call else f"ZqText{number}Qz"
            text += self.between[pair]
        return text

    def _opening_in_go(self, text: str) -> str:
        actions = {"ZqSystemQz": "{{ .System }}"}
        if self.with_tools:
            text = text.replace(self._between_tools.join(json.dumps(tool) for tool in _tools(2)), "ZqToolsQz")
            joint = _literal(self._between_tools)
            actions["ZqToolsQz"] = (
                f"{{{{ range $n, $_ := .Tools }}}}{{{{ if $n }}}}{joint}{{{{ end }}}}{{{{ json . }}}}{{{{ end }}}}"
            )
        return "".join(actions[part] if number % 2 else _literal(part) for number, part in enumerate(_MARK.split(text)))


def _literal(text: str) -> str:
    """As plain text where that is safe, since Ollama finds the marker of a tool call only there."""
    if re.search(r'\{\{|"""|\{$|\r', text):
        return "{{ " + json.dumps(text, ensure_ascii=False).replace('\\"', "\\x22") + " }}"
    return text


def _messages(kinds: Sequence[str], system: bool = False) -> list[Any]:
    messages: list[Any] = [{"role": "system", "content": "ZqSystemQz"}] * system
    for number, kind in enumerate(kinds):
        call = {"id": "call00000", "name": "ZqCalledQz", "arguments": {"key": 1}}
        own: dict[str, Any] = {
            "call": {"role": "assistant", "content": "", "tool_calls": [call]},
            "tool": {"tool_call_id": call["id"]},
        }
        messages.append({"role": kind, "content": f"ZqText{number}Qz"} | own.get(kind, {}))
    return messages


def _tools(count: int) -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": {}}
    functions = ({"name": f"ZqListed{n}Qz", "description": "A tool", "parameters": parameters} for n in range(count))
    return [{"type": "function", "function": function} for function in functions]


def _try(template: ChatTemplate, messages: list[Any], tools: Any) -> str:
    try:
        return template.render(messages, tools, prompt=True)
    except BadRow:
        return ""
