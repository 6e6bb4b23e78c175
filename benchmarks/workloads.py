"""Three seeded workloads: short identity pairs, tool calls under one long tool list, and rows that share nothing."""

import random
import re
from collections.abc import Callable
from typing import Any

from common.bundled import bundled_file
from common.dataset.identity import Facts, IdentitySet

Row = dict[str, Any]

_ROWS = 160
_CITIES = ("Oslo", "Lima", "Accra", "Hanoi", "Perth", "Quebec", "Porto", "Pune", "Tunis", "Osaka", "Cusco", "Turin")
_WEATHER_QUESTIONS = (
    "What will the weather be like in {city} over the next {days} days?",
    "I fly to {city} tomorrow and stay {days} days. Should I pack a coat?",
    "Give me a {days}-day forecast for {city}, please.",
    "Is rain expected in {city} within {days} days?",
    "We are planning a picnic in {city}. Which of the next {days} days looks best?",
)


def identity_rows(draw: random.Random) -> list[Row]:
    facts = Facts("Zen Nano", "Zen LM", "SmolLM2-135M-Instruct", "135 million", 30, 8192)
    conversations = IdentitySet(facts, draw.randrange(2**32), takes_system_prompt=False).conversations()
    return [dict(conversation) for conversation in conversations if len(conversation["messages"]) == 2]


def tool_rows(draw: random.Random) -> list[Row]:
    def tool(name: str, description: str, **properties: Row) -> Row:
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}

    city = {"type": "string", "description": "The name of the city"}
    days = {"type": "integer", "description": "How many days ahead to look, from 1 to 14"}
    tools = [
        tool("get_current_weather", "Get the weather in a city right now", city=city),
        tool("get_weather_forecast", "Get a city's forecast for the coming days", city=city, days=days),
    ]
    system = "Use the tools to answer. If the user does not say which city is meant, ask before you call one."
    rows = []
    for _ in range(_ROWS):
        arguments = {"city": draw.choice(_CITIES), "days": draw.randint(2, 14)}
        call = {"type": "function", "function": {"name": "get_weather_forecast", "arguments": arguments}}
        messages = [
            {"role": "system", "content": system},
            {"role": "user", "content": draw.choice(_WEATHER_QUESTIONS).format(**arguments)},
            {"role": "assistant", "tool_calls": [call]},
        ]
        rows.append({"messages": messages, "tools": tools})
    return rows


def unshared_rows(draw: random.Random) -> list[Row]:
    words = re.findall(r"[a-z]{2,}", bundled_file("base_training.jsonl").read_text())

    def text(mean_words: int) -> str:
        return " ".join(draw.choices(words, k=3 + min(int(draw.expovariate(1 / mean_words)), 3 * mean_words)))

    return [{"instruction": text(15), "output": text(130)} for _ in range(_ROWS)]


WORKLOADS: dict[str, Callable[[random.Random], list[Row]]] = {
    "identity": identity_rows,
    "tools": tool_rows,
    "unshared": unshared_rows,
}
