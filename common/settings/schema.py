"""The one settings class. Flags, YAML keys, help and validation all come from it."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationInfo,
    field_serializer,
    field_validator,
)

from .shardings import SHARDINGS, Sharding, ShardingName

Stage = Literal["base", "instruct", "thinking"]
Precision = Literal["fp32", "bf16", "fp16"]
Optimizer = Literal[
    "adamw_torch",
    "adamw_torch_fused",
    "adamw_8bit",
    "adamw_bnb_8bit",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
    "adafactor",
    "sgd",
]
Tracker = Literal["tensorboard", "wandb", "mlflow", "trackio", "none"]
Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]

DEFAULT_VAL_SPLIT = 0.05
DEFAULT_VAL_LIMIT = 1000
USUAL_CONTEXT_OF_A_TRY = 32768


# What a setting decides: the `result`; the `layout` of the work; a `detail` of how it is done or shown; or `nothing`
# of the run itself. An unfinished run can go on with any but the first changed.
Role = Literal["result", "layout", "detail", "nothing"]


def _option(default: Any, description: str, decides: Role = "result", **limits: Any) -> Any:
    """Runs that were stored before a setting existed are taken to have had its default."""
    return Field(default=default, description=description, json_schema_extra={"decides": decides}, **limits)


class _Group(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    seed: int = _option(42, "seeds the order, the splits, the adapter and dropout", ge=0, lt=2**32)
    # The settings that the user chose, which no recipe may adjust.
    explicit: frozenset[str] = Field(default=frozenset(), exclude=True)

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_written(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("it is not a switch")  # pydantic would take `true` for 1
        if info.field_name in LIST_SETTINGS and isinstance(value, str | Path | int | float):
            return [str(value)]
        if value == "":
            raise ValueError("it is empty")
        return value

    @field_validator("*")
    @classmethod
    def _expand_home(cls, value: Any) -> Any:
        return value.expanduser() if isinstance(value, Path) else value

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class ModelSettings(_Group):
    """Which weights are loaded, and how."""

    model: Word = _option("qwen3-4b", "registry key")
    base_model: Word = _option(..., "hub id or folder whose weights replace the registry's")
    tiny: bool = _option(False, "train the model's tiny random twin, to try the code path")
    from_run: Path | None = _option(None, "start from this run's result")
    trust_remote_code: bool = _option(False, "run the code that comes with the base model")
    quantization: Literal["none", "4bit", "8bit"] = _option("none", "how the frozen weights are stored")
    cache_quantized: bool = _option(False, "keep the quantized weights in the cache, for a faster restart", "nothing")
    use_lora: bool = _option(True, "train an adapter; without it every weight is trained")


class DataSettings(_Group):
    """Which rows are read, and how they become tokens."""

    data: list[Word] = _option([], "file, folder, glob or hub data set; repeat it to mix several")
    data_weight: list[Annotated[float, Field(ge=0)]] = _option([], "one for each --data: its share of an epoch")
    secrets: Literal["redact", "drop", "keep"] | None = _option(None, "for passwords, keys and tokens (redact)")
    personal_data: Literal["redact", "keep"] | None = _option(
        None, "for e-mail addresses and the owner's name in home paths (redact in logs, else keep)"
    )
    new_since: Path | None = _option(None, "train only the turns that this run, and those before it, did not read")
    dedup: Literal["none", "exact", "near"] | None = _option(None, "which copies to drop (exact in logs, else none)")
    tools: Path | None = _option(None, "JSON file of tool schemas, for rows and logs that have none")
    column: list[Word] = _option([], "FIELD=COLUMN: read a column under a known name, as in output=reply")
    where: list[Word] = _option([], "COLUMN=VALUE, or != < <= > >=: keep only such rows, or sessions of logs")
    max_samples: int | None = _option(None, "use this many conversations, drawn from all of the data", ge=1)
    val_split: float | None = _option(None, "share held out for validation (0.05, from 5 to 1,000)", ge=0, lt=1)
    test_split: float = _option(0.0, "share held out for a test loss at the end", ge=0, lt=1)
    skip_bad_rows: bool = _option(False, "go on past malformed rows, and list them in the run's folder")
    chat_template: Path | None = _option(None, "in place of the model's: a Jinja file, chatml-tools or plain-tools")
    stage: Stage | None = _option(None, "what to train: all text, answers, or reasoning and answers")
    max_seq_length: int = _option(
        ..., "longest token sequence (as the data needs, and the model and the plan allow)", ge=2
    )
    # Set when the length follows the data, so that documents keep their windows. It has no flag.
    document_tokens: int | None = None
    identity: Word | None = _option(None, "teach the model this name, with the bundled identity set")
    maker: Word = _option("Zen LM", "who the model says trained it")
    replay: float | None = _option(
        None, "share of the conversations that are the base model's own answers to general prompts", ge=0, le=0.9
    )
    replay_prompts: Path | None = _option(None, "your own prompts for --replay: one a line, or rows of any data shape")
    objective: Literal["auto", "sft", "dpo", "grpo"] = _option(
        "auto", "auto takes DPO for preference pairs, and GRPO for --tasks; sft takes the pairs' chosen"
    )

    @property
    def document_window(self) -> int:
        return self.document_tokens or self.max_seq_length


class TaskSettings(_Group):
    """Tasks, and how a try at one is made."""

    tasks: Path | None = _option(None, "a folder of Harbor tasks, or a file of rows with a prompt")
    reward: Word | None = _option(None, "FILE.py:FUNCTION, which scores the answers to rows, as in TRL")
    agent: Word = _option("shell", "ours, with one bash tool; or a command, which runs inside the sandbox")
    agent_folder: list[Word] = _option([], "a folder that the agent's command needs, shown read-only; repeatable")
    sandbox: Annotated[str, Field(pattern=r"^(auto|bubblewrap|docker|podman|harbor:[\w-]+)$")] = _option(
        "auto", "auto, bubblewrap, docker, podman, or harbor:NAME for one of Harbor's remote environments"
    )
    test_network: bool = _option(False, "let the tests reach the network, in Docker or Podman; the agent never does")
    tries: int = _option(8, "for each task (8 in train, 4 in eval)", ge=1, le=1024)
    max_turns: int = _option(30, "model calls in a try", ge=1)
    max_new_tokens: int = _option(1024, "of each answer in a try", ge=1)
    temperature: float = _option(1.0, "at which tries are sampled", ge=0.01, le=10)
    tries_at_once: int = _option(32, "tries that are under way side by side", "detail", ge=1, le=1024)
    sampler_url: Word | None = _option(None, "sample on this vLLM server, which is given each step's adapter")


class AdapterSettings(_Group):
    """The LoRA adapter."""

    lora_rank: int = _option(..., "rank of the adapter", ge=1)
    lora_alpha: int | None = _option(None, "scale of the adapter (twice the rank)", ge=1)
    lora_dropout: float = _option(0.05, "dropout on the adapter's input", ge=0, lt=1)
    lora_targets: list[Word] = _option(
        ["attention", "mlp"], "layers to adapt: attention, mlp, experts, or a name such as q_proj", min_length=1
    )
    train_control_tokens: bool | None = _option(
        None, "train the embeddings of the template's markers (those that the base model never learned)"
    )

    @property
    def alpha(self) -> int:
        return self.lora_alpha or 2 * self.lora_rank


class OptimizerSettings(_Group):
    """The steps: their number, their size and their rate."""

    epochs: int = _option(2, "passes over the data", ge=1)
    max_steps: int | None = _option(None, "optimizer steps, in place of epochs; repeats the data if needed", ge=1)
    batch_size: int = _option(..., "a step is batch size x accumulation x ranks conversations", "detail", ge=1)
    grad_accum: int = _option(..., "the other factor of a step's size", "detail", ge=1)
    lr: float = _option(..., "peak learning rate", gt=0, le=1)
    schedule: Literal["cosine", "linear", "constant"] = _option("cosine", "learning rate after the warm-up")
    warmup_ratio: float = _option(0.03, "share of the steps that warm up", ge=0, le=1)
    optim: Optimizer | None = _option(None, "optimizer (adamw_8bit on CUDA, else adamw_torch)")
    weight_decay: float = _option(0.01, "weight decay, on matrices only", ge=0)
    max_grad_norm: float = _option(1.0, "clip the gradient to this norm", gt=0)
    dpo_beta: float = _option(0.1, "how firmly DPO holds the model near its start", gt=0)


class ParallelismSettings(_Group):
    """How a step is computed, and on which devices."""

    backend: Literal["auto", "transformers", "deepspeed", "unsloth", "mlx", "autotrain", "hf-jobs"] = _option(
        "auto", "what trains the model; auto never takes the cloud", "layout"
    )
    packing: Literal["tree", "none"] = _option(
        "tree", "compute shared prefixes once, or one sequence at a time", "layout"
    )
    pack_tokens: int | None = _option(None, "tokens in one forward pass (from the plan)", "layout", ge=1)
    tile_tokens: int | None = _option(
        None, "tokens that a recomputed layer works on at once (from the plan)", "layout", ge=1
    )
    offload_activations: Literal["auto", "none", "host", "disk"] = _option(
        "auto", "where layers' inputs wait for the backward pass; disk uses the run's folder", "layout"
    )
    precision: Precision | None = _option(None, "arithmetic (chosen for the hardware)")
    gradient_checkpointing: bool | None = _option(None, "recompute activations (only when memory needs it)", "layout")
    use_flash_attention: bool = _option(True, "fused attention kernels; without them, plain matrix products", "detail")
    kernels: Literal["auto", "stock", "fused", "compiled"] = _option(
        "auto",
        "for the layers' arithmetic in torch (compiled on CUDA, else fused); each is checked before use",
        "detail",
    )
    gpus: int = _option(1, "GPUs on each machine", "layout", ge=1, le=1024)
    sharding: ShardingName = _option(
        "auto", "how the GPUs share the work (the fastest that fits, by the plan)", "layout"
    )
    offload: bool | None = _option(
        None, "keep ZeRO-3's shards in host memory (only when the GPUs cannot hold them)", "layout"
    )
    deepspeed_config: Path | None = _option(None, "your own DeepSpeed JSON file")
    nnodes: int = _option(1, "machines; run the same command on each", "layout", ge=1)
    node_rank: int = _option(0, "this machine's number, from 0", "nothing", ge=0)
    master_addr: Word | None = _option(None, "address of machine 0", "nothing")
    master_port: int = _option(29500, "a free port of machine 0", "nothing", ge=1, le=65535)
    force: bool = _option(False, "train even if the plan says that the run does not fit", "nothing")

    @property
    def recomputes(self) -> bool:
        """Whether every pass is asked to, and not only those that need it."""
        return bool(self.gradient_checkpointing or self.tile_tokens or self.offload_activations in ("host", "disk"))

    @property
    def may_tile(self) -> bool:
        """The engines shard by this and not by the layout, which can lose its tiles between a start and a resume."""
        return self.packing == "tree" and self.gradient_checkpointing is not False

    @property
    def named_sharding(self) -> Sharding | None:
        """None where the plan chooses."""
        return SHARDINGS.get(self.sharding)

    @property
    def ranks(self) -> int:
        devices = self.gpus * self.nnodes
        return self.named_sharding.dims(devices).data if self.named_sharding else devices


class RunSettings(_Group):
    """The run's folder, and what is written there."""

    output_dir: Path = _option(..., "the run's folder", "nothing")
    overwrite: bool = _option(False, "replace the run in the output folder", "nothing")
    dry_run: bool = _option(False, "print the plan and the launch command, and stop", "nothing")
    save_steps: int = _option(500, "steps between checkpoints", "detail", ge=1)
    save_minutes: float = _option(30.0, "also save when this long has passed since the last checkpoint", "detail", gt=0)
    keep_checkpoints: int = _option(3, "checkpoints to keep", "detail", ge=1)
    keep_best: bool = _option(False, "end with the weights whose validation loss was the lowest, not with the last")
    eval_steps: int | None = _option(
        None, "steps between validations (as --save-steps); one ends each run", "detail", ge=1
    )
    logging_steps: int = _option(10, "steps between printed lines and TensorBoard points", "detail", ge=1)
    report_to: list[Tracker] = _option(
        ["tensorboard"], "where metrics go besides metrics.jsonl; repeatable", "detail", min_length=1
    )
    logging_dir: Path | None = _option(None, "TensorBoard's folder (tensorboard/ in the run's folder)", "detail")
    use_bitdelta: bool = _option(
        False, "also store the result as a 1-bit delta from its base, in the run's bitdelta/", "nothing"
    )
    bitdelta_ratio: float = _option(0.1, "share of each matrix's weights that keep a delta", "nothing", gt=0, le=1)

    @field_serializer("report_to")
    def _one_name_stays_text(self, names: list[Tracker]) -> Tracker | list[Tracker]:
        return names[0] if len(names) == 1 else names


class CloudSettings(_Group):
    """Rented hardware."""

    flavor: Word | None = _option(None, "hardware to rent (hf-jobs: the cheapest that fits; autotrain: this machine)")
    yes: bool = _option(False, "rent it without asking")
    detach: bool = _option(False, "submit the job and return; the same command follows it again")
    job_timeout: float | None = _option(None, "hours after which hf-jobs stops the job (from the plan)", gt=0)
    job_image: Word | None = _option(None, "Docker image for hf-jobs, with Python 3.11 or newer (PyTorch's)")


class Settings(
    CloudSettings,
    RunSettings,
    ParallelismSettings,
    OptimizerSettings,
    AdapterSettings,
    TaskSettings,
    DataSettings,
    ModelSettings,
):
    """Everything that a run can be told, under flat names. A part that needs one group is typed to take only that."""

    @property
    def global_batch(self) -> int:
        """Conversations in one optimizer step, over all ranks."""
        return self.batch_size * self.grad_accum * self.ranks

    def for_another_process(self) -> str:
        """As `model_validate_json` reads it."""
        return json.dumps(self.model_dump(mode="json") | {"explicit": sorted(self.explicit)})


CLOUD_BACKENDS = ("hf-jobs", "autotrain")
CLOUD_SETTINGS = tuple(CloudSettings.__annotations__)
TASK_SETTINGS = tuple(TaskSettings.__annotations__)
LIST_SETTINGS = tuple(name for name, field in Settings.model_fields.items() if get_origin(field.annotation) is list)
SETTING_NAMES = tuple(name for name in Settings.model_fields if name not in ("explicit", "document_tokens"))


def settings_that_decide(*roles: Role) -> set[str]:
    """The names of the settings that have one of these roles."""
    fields = Settings.model_fields
    return {name for name in fields for role in roles if fields[name].json_schema_extra == {"decides": role}}


def flag_for(setting: str) -> str:
    """A setting's flag, as in --lora-rank."""
    return "--from" if setting == "from_run" else "--" + setting.replace("_", "-")
