"""Small byte-pair tokenizers with each family's markers, under templates of our own that behave like theirs."""

from functools import cache
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from ..bundled import bundled_file

BYTE_PAIRS = 600


class Family(NamedTuple):
    special: str  # the first is EOS
    plain: str  # added tokens that are not flagged as special
    stops: str


FAMILIES = {
    "qwen": Family(
        "<|im_end|> <|im_start|> <|endoftext|>",
        "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
        "<|im_end|> <|endoftext|>",
    ),
    "glm": Family(
        "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
        "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response> <arg_key> <arg_value> /nothink",
        "<|endoftext|> <|user|> <|observation|>",
    ),
    "kimi": Family(
        "[EOS] <|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|>",
        "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|> "
        "<|tool_call_end|>",
        "<|im_end|>",
    ),
    "mistral": Family(
        "</s> <s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] "
        "[ARGS] [CALL_ID] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CONTENT]",
        "",
        "</s>",
    ),
}


def family_and_template(hub_id: str) -> tuple[str, str]:
    family = {"Qwen": "qwen", "zai-org": "glm", "moonshotai": "kimi", "mistralai": "mistral"}[hub_id.partition("/")[0]]
    template = bundled_file(f"twin_templates/{family}.jinja").read_text()
    if family == "qwen":
        template = f"{{%- set thinks = {'false' if hub_id.endswith('2507') else 'true'} %}}\n{template}"
    return family, template


def make_tokenizer(family: str, template: str | None, **options: Any) -> PreTrainedTokenizerFast:
    """Its pad token is its EOS, as in SmolLM2 and GLM."""
    special, plain = FAMILIES[family].special.split(), FAMILIES[family].plain.split()
    backend = Tokenizer.from_str(_byte_pairs())
    backend.add_special_tokens(special)
    backend.add_tokens([AddedToken(token, normalized=False) for token in plain])
    if "<s>" in special:
        options["bos_token"] = "<s>"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=special[0], pad_token=special[0], chat_template=template, **options
    )


@cache
def _byte_pairs() -> str:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    # Real vocabularies merge two line breaks, which moves token borders where a prompt meets its answer.
    text = [bundled_file("general_prompts.txt").read_text(encoding="utf-8"), *["a\n\n"] * 500]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=BYTE_PAIRS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(text, trainer)
    return tokenizer.to_str()
