"""A full model, laid out as its base is, written shard by shard. It is in floating point, but for INT4 experts."""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.utils import cached_file

from ..console import say
from ..errors import TrainingError, UserError
from ..families import hub
from ..inference.result import Result
from ..modeling.device import DTYPES
from ..modeling.log_probs import answer_logits
from ..modeling.skeleton import build_skeleton, correct_latent_norms, model_class
from ..modeling.weight_files import CPU, WeightFiles
from ..modeling.weight_mapping import MappedWeights
from ..planner.architecture import INT4_BYTES
from ..planner.hardware import GIB, return_freed_memory, this_machine
from ..settings.schema import Precision
from .options import Findings, Options
from .verification import Mismatch, Reference, prompt_by

_LARGEST_SHARD = 4 * GIB
_BESIDE_THE_WEIGHTS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json", "LICENSE")


def write(result: Result, options: Options, folder: Path, scratch: Path, findings: Findings) -> None:
    """Writes the merged model into `folder`, and verifies it in transformers."""
    keeps_int4 = _keeps_int4(result, findings)
    write_model(result, options, folder, keeps_int4=keeps_int4)
    reference = Reference(result, options, findings)
    config = hub.load_config(str(folder), result.settings.trust_remote_code)
    tokenizer = hub.load_tokenizer(str(folder), config, result.settings.trust_remote_code)
    reference.check_prompts("transformers", lambda sample: prompt_by(tokenizer, sample))
    _keep_own_token_ids(tokenizer, folder, reference, findings)
    reference.check_stops("transformers", hub.load_stop_ids(str(folder), config).__contains__)
    if reference.precision is None:
        check_files(result, options, folder)
        return reference.say_checked_instead(
            "transformers", f"its prompts and stops are the run's, and {FILES_CHECKED}"
        )
    model = _stock_model(folder, config, DTYPES[reference.precision], result.settings.trust_remote_code)
    if correct_latent_norms(model):
        findings.add(
            "transformers gives this model's latent norms an epsilon of 1e-6. It was trained, and is verified here, "
            "with the config's, which vLLM and llama.cpp use. For that, set each *_a_layernorm's variance_epsilon."
        )
    logits = [answer_logits(model, [(sample.prompt, sample.answer)])[0] for sample in reference.samples]
    return reference.check_logits("transformers", logits, is_exact=precision_of(result, options) == "fp32")


def has_trained_experts(result: Result) -> bool:
    """If so, INT4 experts are exported in floating point."""
    return result.kind != "adapter" or "experts" in result.adapter_settings.lora_targets


def _keeps_int4(result: Result, findings: Findings) -> bool:
    if not result.base_files.int4_names:
        return False
    if has_trained_experts(result):
        findings.add("The experts were trained. INT4 would round that away, so they are in floating point.", True)
        return False
    findings.add("The experts keep their INT4 bytes. To be verified in transformers, they are unpacked as they load.")
    return True


def _keep_own_token_ids(tokenizer: Any, folder: Path, reference: Reference, findings: Findings) -> None:
    """Unless it may run the model's code, transformers converts Kimi's tiktoken vocabulary by another splitting rule.

    It takes a tokenizer.json first, so the export gets one with the tokenizer's own rule.
    """
    encoding: Any = getattr(tokenizer, "model", None)
    if not hasattr(encoding, "_pat_str"):
        return
    special_tokens = sorted(encoding._special_tokens, key=encoding._special_tokens.get)
    vocabulary = str(folder / tokenizer.vocab_files_names["vocab_file"])
    converter = TikTokenConverter(vocabulary, encoding._pat_str, extra_special_tokens=special_tokens)
    converter.converted().save(str(folder / "tokenizer.json"))
    stock = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if all(prompt_by(stock, sample) == sample.prompt for sample in reference.samples):
        findings.add("The model's own tokenizer is kept. Without its code, tokenizer.json gave the same ids.")
    else:
        findings.add("Serve it with --trust-remote-code: without its own tokenizer, prompts get other ids.", True)


def precision_of(result: Result, options: Options) -> Precision:
    """Of the stored weights."""
    return options.precision or result.settings.precision or "bf16"


def write_model(result: Result, options: Options, folder: Path, copies: float = 1, keeps_int4: bool = False) -> None:
    """`copies` is how many times its size the whole export needs on the disk."""
    files, dtype = _weights(result, options), DTYPES[precision_of(result, options)]
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in files.shapes().items()}
    kept = files.int4_names if keeps_int4 else {}
    sizes |= {name: int(sizes[name] / dtype.itemsize * INT4_BYTES) for name in kept}
    if (needed := copies * sum(sizes.values())) > (free := shutil.disk_usage(folder).free):
        raise UserError(f"The export needs {needed / GIB:,.1f} GiB of disk, and {free / GIB:,.1f} are free. Make room.")
    shards = list(_shards(sizes, min(max(path.stat().st_size for path in files.paths), _LARGEST_SHARD)))
    say(f"Merging {sum(sizes.values()) / GIB:,.2f} GiB in {precision_of(result, options)}, shard by shard.")
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        tensors = {name: _as_stored(result, files, name, dtype) for name in names if name not in kept}
        for name in sorted(kept.keys() & names):
            tensors |= {name + part: files.as_stored(name + part) for part in hub.INT4_PARTS}
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
        del tensors
        return_freed_memory()
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    _write_config(result, dtype, folder, keeps_int4)
    save_tokenizer(result, folder)


def save_tokenizer(result: Result, folder: Path) -> None:
    """With the template that was trained, and the tokens at which the result stops."""
    result.labeller.tokenizer.save_pretrained(folder)
    generation = hub.load_generation_config(result.generation_config_folder, result.config("tuned"))
    generation.eos_token_id, generation._from_model_config = result.stop_ids, False
    generation.to_json_file(folder / "generation_config.json")


FILES_CHECKED = "the merged tensors fill the config, and each reads back as it was computed"


def check_files(result: Result, options: Options, folder: Path) -> None:
    """For a model too big to load: the written tensors must fill it, and read back as computed."""
    written, computed = WeightFiles(str(folder), None), _weights(result, options)
    dtype = DTYPES[precision_of(result, options)]
    MappedWeights(written, result.skeleton)
    for name in computed.shapes():
        if name in written.int4_names:
            found, wanted = written.read_int4(name, CPU), computed.read_int4(name, CPU)
        else:
            found, wanted = written.read(name), _as_stored(result, computed, name, dtype)
        if not found.equal(wanted):
            raise Mismatch(f"{name} does not read back as it was written")


def _weights(result: Result, options: Options) -> WeightFiles:
    return result.tuned_files(result.rounded_base_files if options.as_trained else None)


def _as_stored(result: Result, files: WeightFiles, name: str, dtype: torch.dtype) -> Tensor:
    tensor = files.read(name)
    if not tensor.is_floating_point():
        return tensor
    stays_wide = any(part in name for part in result.skeleton._keep_in_fp32_modules_strict or ())
    rounded = tensor.to(torch.float32 if stays_wide else dtype, copy=tensor._is_view()).contiguous()
    if rounded.numel() and not all(math.isfinite(bound) for bound in rounded.aminmax()):
        raise TrainingError(f"{name} is not finite in {dtype}. Nothing was written. Try --precision bf16.")
    return rounded


def _shards(sizes: dict[str, int], limit: int) -> Iterator[list[str]]:
    names, total = list[str](), 0
    for name, size in sizes.items():
        if names and total + size > limit:
            yield names
            names, total = [], 0
        names.append(name)
        total += size
    yield names


def _write_config(result: Result, dtype: torch.dtype, folder: Path, keeps_int4: bool) -> None:
    def in_floating_point(fields: dict[str, Any]) -> dict[str, Any]:
        kept = {}
        for name, value in fields.items():
            if name in ("dtype", "torch_dtype"):
                value = str(dtype).removeprefix("torch.")
            elif name.endswith("_config") and isinstance(value, dict):
                value = in_floating_point(value)
            if keeps_int4 or name != "quantization_config":
                kept[name] = value
        return kept

    base = result.model_path("base")
    fields = hub.as_loaded(hub.read_config(base))
    fields.pop("_name_or_path", None)
    fields.setdefault("architectures", [type(result.skeleton).__name__])  # what vLLM and llama.cpp go by
    (folder / "config.json").write_text(json.dumps(in_floating_point({"dtype": None} | fields), indent=2) + "\n")
    own_code = {f"{name.partition('.')[0]}.py" for name in fields.get("auto_map", {}).values() if isinstance(name, str)}
    for name in (*_BESIDE_THE_WEIGHTS, *own_code):
        if path := optional_file(base, name):
            shutil.copyfile(path, folder / Path(name).name)


def optional_file(model: str, name: str) -> str | None:
    """The local path of a model's file, if it has that file."""
    ignored = ("missing_entries", "connection_errors", "gated_repo")
    return cached_file(model, name, **{f"_raise_exceptions_for_{kind}": False for kind in ignored})


def _stock_model(folder: Path, config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """By transformers' own loader, from nothing but the folder."""
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": trust_remote_code, "output_loading_info": True}
    kind, files, source = model_class(config), WeightFiles(str(folder), None), str(folder)
    if files.int4_names:
        kind, source = type(build_skeleton(config, dtype)), ""
        options |= {"config": config, "state_dict": {name: files.read(name) for name in files.shapes()}}
    model, report = kind.from_pretrained(source or None, device_map="auto" if this_machine().gpus else None, **options)
    if missing := sorted(report["missing_keys"]):
        raise Mismatch(f"transformers does not find {missing[0]} in it")
    return model.eval()
