"""The agents: ours, which is a loop with one tool, and any command, which talks to a server of its try's own."""

import secrets
import threading
import time
from collections.abc import Mapping

import numpy as np

from ..dataset.conversation import BadRow, Conversation, Message, ToolCall
from ..dataset.read.calls import numbered_call_id
from ..sampling.sampler import Answer, Sampling
from ..serving.api import ApiError, Options, PromptTooLong, Request
from ..serving.exchange import Exchange
from ..serving.guard import Guard
from ..serving.model import ServedModel
from ..serving.replies import Reply
from ..settings.schema import TaskSettings
from .sandboxes.sandbox import TIMED_OUT, Broken, Output, Sandbox, last_line
from .tries import ModelCall, Try

_COMMAND = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
BASH = {"type": "function", "function": {"name": "bash", "description": "Run a shell command.", "parameters": _COMMAND}}
SECONDS_A_COMMAND = 120


class Policy:
    """The model as one try has it. Each call has a seed of its own, and is kept."""

    def __init__(self, model: ServedModel, attempt: Try, settings: TaskSettings, seed: list[int]) -> None:
        self.model, self.attempt, self._settings, self._seed = model, attempt, settings, seed
        self._asked = 0
        self.answer: Answer | None = None  # the one that `ask` waits for
        self.is_stopped = False

    def sampling(self, request: Request, choice: int = 0) -> Sampling:
        """From the whole distribution, whatever the agent asks for, since a cut would bias what is learned."""
        settings = self._settings
        if self._asked >= settings.max_turns:
            self.attempt.ending = "out of turns"
            raise ApiError(400, f"This try has had its {settings.max_turns} turns.")
        self._asked += 1
        seed = int(np.random.SeedSequence([*self._seed, self._asked]).generate_state(1)[0] >> 1)
        temperature = 0.0 if self.attempt.is_greedy else settings.temperature
        tokens = min(request.max_tokens or settings.max_new_tokens, settings.max_new_tokens)
        return Sampling(self.model.labeller.template.stop_ids, tokens, temperature, seed=seed)

    def ask(self, conversation: Conversation) -> Reply:
        """Waits for the sampler's thread. Raises PromptTooLong, and ApiError once the turns are used up."""
        request, has_ended = Request(conversation, Options()), threading.Event()
        prompt = self.model.prompt(request)
        answer = Answer(prompt, self.sampling(request), lambda grown: has_ended.set() if grown.stop_reason else None)
        self.model.sampler.submit(answer)
        self.answer = answer
        if not self.is_stopped:
            has_ended.wait()
        if answer.error:
            raise answer.error
        if self.is_stopped:
            answer.cancel()
            raise Broken("it was stopped")
        reply = Reply(0, answer, request, self.model.labeller.tokenizer, self.model.syntax)
        reply.grown()
        self.keep(request, reply)
        return reply

    def keep(self, request: Request, reply: Reply) -> None:
        answer, said = reply.answer, reply.as_a_message()
        if reply.was_cut_off:
            said["context_only"] = True
        self.attempt.calls.append(ModelCall(answer.prompt, answer.tokens, answer.log_probs))
        self.attempt.conversations.append(
            {**request.conversation, "messages": [*request.conversation["messages"], said]}
        )

    def stop(self) -> None:
        """From any thread."""
        self.is_stopped = True
        if self.answer:
            self.answer.cancel()


def shell_agent(policy: Policy, sandbox: Sandbox) -> None:
    """Until the model answers without a call. Only its commands count against the task's time."""
    attempt, seconds_left = policy.attempt, sandbox.task.limits.agent_seconds
    messages: list[Message] = [{"role": "user", "content": sandbox.task.instruction}]
    while True:
        try:
            reply = policy.ask({"messages": list(messages), "tools": [BASH]})
        except PromptTooLong as error:
            if not attempt.calls:
                raise Broken("its instruction is longer than the model's context") from error
            attempt.ending = "out of context"
            return
        except ApiError:
            return
        except BadRow as error:
            raise Broken(str(error)) from error
        if reply.was_cut_off:
            attempt.ending = "cut off"
        if reply.was_cut_off or not reply.calls:
            return
        earlier = sum(len(message.get("tool_calls", ())) for message in messages)
        for number, call in enumerate(reply.calls, earlier):
            call["id"] = numbered_call_id(number)  # a random one would change the next prompt of some templates
        messages.append(reply.as_a_message() | {"context_only": True})
        for call in reply.calls:
            started = time.monotonic()
            result = _result(call, sandbox, min(SECONDS_A_COMMAND, seconds_left))
            messages.append({"role": "tool", "content": result, "tool_call_id": call["id"]})
            seconds_left -= time.monotonic() - started
            if seconds_left <= 0:
                attempt.ending = "out of time"
                return


def _result(call: ToolCall, sandbox: Sandbox, seconds: float) -> str:
    command = call["arguments"].get("command")
    if call["name"] != "bash" or not isinstance(command, str):
        return 'Error: the only tool is bash, and it takes a "command".'
    return as_a_result(sandbox.run(command, seconds))


def as_a_result(output: Output) -> str:
    """What the model is shown of a command."""
    status = "It was stopped, since it took too long." if output.status == TIMED_OUT else f"Exit code {output.status}"
    return "\n".join(filter(None, [output.text.rstrip(), status if output.status else ""])) or "ok"


def command_agent(command: str, policy: Policy, sandbox: Sandbox) -> None:
    """Until the command ends."""
    from ..serving.app import Server, in_the_background

    def keep(exchange: Exchange, _: Mapping[str, str]) -> None:
        for reply in exchange.replies:
            policy.keep(exchange.request, reply)

    key = secrets.token_hex(16)
    server = Server(policy.model, Guard(key), keep, policy.sampling)
    with sandbox.listener() as listener, in_the_background(server.app, listener):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        variables = {
            "TASK_INSTRUCTION": sandbox.task.instruction,
            "OPENAI_BASE_URL": f"{url}/v1",
            "OPENAI_API_KEY": key,
        }
        variables |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": key}
        output = sandbox.run(command, sandbox.task.limits.agent_seconds, variables)
    if output.status == TIMED_OUT:
        policy.attempt.ending = "out of time"
    if not policy.attempt.calls:
        raise Broken(f"the agent ended without an answer of the model ({last_line(output.text).replace(key, '<KEY>')})")
