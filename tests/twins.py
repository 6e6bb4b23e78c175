"""Tiny tokenizers and models, made offline and seeded."""

from functools import cache

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from common.bundled import bundled_file

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Each family's special tokens, its EOS first, and its added tokens that are not flagged as special.
FAMILIES = {
    "qwen": (
        "<|im_end|> <|im_start|> <|endoftext|>",
        "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
    ),
    "glm": (
        "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
        "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response> <arg_key> <arg_value> /nothink",
    ),
    "kimi": (
        "[EOS] <|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|>",
        "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|> "
        "<|tool_call_end|>",
    ),
    "mistral": (
        "</s> <s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] "
        "[ARGS] [CALL_ID] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CONTENT]",
        "",
    ),
}
VOCABULARY = 640


@cache
def _byte_pairs():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    text = [bundled_file(name).read_text() for name in ("general_prompts.txt", "identity.yaml")] + ["a\n\n"] * 500
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        text, trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    )
    return tokenizer.to_str()


def make_tokenizer(family="qwen", template=CHATML, **options):
    """Its pad token is its stop token, as in SmolLM2."""
    special, plain = (tokens.split() for tokens in FAMILIES[family])
    backend = Tokenizer.from_str(_byte_pairs())
    backend.add_special_tokens(special)
    backend.add_tokens([AddedToken(token, normalized=False) for token in plain])
    if "<s>" in special:
        options["bos_token"] = "<s>"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=special[0], pad_token=special[0], chat_template=template, **options
    )


def make_model(model_type="llama", **changes):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 4096,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": 600,
    }
    torch.manual_seed(0)
    fields = {name: value for name, value in (sizes | changes).items() if value != "unset"}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields), dtype=torch.float32)


def save_twin(folder, model=None, tokenizer=None):
    (model or make_model()).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder
