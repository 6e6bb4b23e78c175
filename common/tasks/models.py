"""A model as tries have it."""

from pathlib import Path

from ..console import say
from ..dataset.chat.calls import call_syntax
from ..dataset.chat.labels import Labeller, read_template
from ..errors import UserError


def with_a_place_for_tools(labeller: Labeller) -> Labeller:
    """An agent needs a template that writes calls. If the model's has no place for them, a bundled one is taken."""
    if labeller.tokenizer.chat_template and not labeller.drops_tools:
        if call_syntax(labeller) is None:
            raise UserError("This model's template writes tool calls in a syntax that cannot be read here.")
        return labeller
    say(f"The model's chat template has no place for tool calls, so the tries use {labeller.bundled_template}.")
    return labeller.with_template(read_template(Path(labeller.bundled_template)))
