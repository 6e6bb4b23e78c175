"""An engine's command line: our flags, and the user's from after `--`, which outrank them."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

Flags = dict[str, str | None]  # a switch has no value


def flags_in(words: Sequence[str], short_names: Mapping[str, str]) -> dict[str, str]:
    """Each flag by its long name, with the word that would be its value. Only the engine knows which take one."""
    found = {}
    for word, following in zip_longest(words, words[1:], fillvalue=""):
        if word.startswith("-"):
            name, has_value, value = word.partition("=")
            found[short_names.get(name, name).replace("_", "-")] = value if has_value else following
    return found


def not_given(ours: Flags, theirs: Mapping[str, str]) -> list[str]:
    """Our words, but for the flags that the user gave. The last would not always win: llama.cpp adds aliases up."""
    kept = {name: value for name, value in ours.items() if name not in theirs}
    return [word for name, value in kept.items() for word in ([name] if value is None else [name, value])]
