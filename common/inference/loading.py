"""Loads a result's two sides, in the backend and with the quantization that it was trained with."""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..console import say, warn
from ..distributed.ranks import Ranks
from ..errors import DoesNotFit, UserError
from ..planner.hardware import GIB, is_installed, require_package, return_freed_memory, this_machine
from ..planner.plan import Plan
from ..planner.search import make_plan
from ..settings.schema import Precision, Settings
from ..settings.shardings import LAYERS, ONE_DEVICE
from ..train.fit import find_architecture, find_machine
from . import Side
from .result import Result

if TYPE_CHECKING:
    from ..modeling.weight_files import WeightFiles
    from ..train.mlx_backend import MlxBackend
    from ..train.torch_backend import TorchBackend

    Model = TorchBackend | MlxBackend

_ROOM_TO_WORK = 1.15  # beyond the weights, for keys, values and logits
_FOR_INFERENCE: dict[str, Any] = {"use_lora": True, "optim": "sgd", "packing": "tree", "kernels": "fused"}
_FOR_INFERENCE |= {
    "gpus": 1,
    "nnodes": 1,
    "sharding": "auto",
    "offload": False,
    "tasks": None,
    "offload_activations": "auto",
}
_FOR_INFERENCE |= dict.fromkeys(("pack_tokens", "tile_tokens", "gradient_checkpointing", "deepspeed_config"))


@dataclass(frozen=True)
class LoadOptions:
    """What is None follows the run, or for the precision the hardware."""

    backend: str | None = None
    quantization: str | None = None
    precision: Precision | None = None


class TooBigToLoad(DoesNotFit):
    """The weights alone are more than this machine holds."""

    def __init__(self, needed: float, usable: float, quantization: str) -> None:
        self.shortfall = f"The model needs {needed / GIB:,.1f} GiB, and {usable / GIB:,.1f} are usable"
        remedy = "" if quantization == "4bit" else ", or --quantization 4bit"
        super().__init__(f"{self.shortfall}. Use a larger machine{remedy}.")


class LoadedModels:
    """`models["base"]` and `models["tuned"]`, each loaded on first use."""

    def __init__(self, result: Result, loading: LoadOptions, keeps_both: bool = False) -> None:
        """Without `keeps_both`, a side that is a model of its own makes room for the other."""
        self._result, self._precision, self._keeps_both = result, loading.precision, keeps_both
        trained_on = result.settings.quantization if result.kind == "adapter" else "none"
        self.quantization = loading.quantization or trained_on
        self.backend = loading.backend or self._usual_backend()
        if self.backend == "mlx":
            require_package("mlx_lm", "--backend mlx")
            if result.kind == "delta":
                raise UserError("A delta is applied in torch. Leave --backend out, or export it with --format mlx.")
        elif self.quantization != "none":
            require_package("bitsandbytes", f"--quantization {self.quantization}")
        if self.quantization == trained_on != "none" and (self.backend == "mlx") != self._was_trained_by_mlx:
            warn(f"{self.backend} quantizes the base in another way than the run did, so answers can differ.")
        self._loaded: dict[Side, Model] = {}

    def __getitem__(self, side: Side) -> "Model":
        own: Side = "tuned" if self._result.kind == "adapter" else side
        if own not in self._loaded:
            if not self._keeps_both:
                self.release()
            self._loaded[own] = self._load(own)
        self._loaded[own].switch_to(side)
        return self._loaded[own]

    def on_base(self, files: "WeightFiles", adapter: Path | None = None) -> "TorchBackend":
        """The base's model on other weights, in torch, in the room of whatever was loaded."""
        self.release()
        return _in_torch(self.plan("base"), self._result.config("base"), adapter, files)

    def release(self) -> None:
        self._loaded.clear()
        gc.collect()
        return_freed_memory()

    def plan(self, side: Side) -> Plan:
        """On one device, or else with the layers spread over this machine's GPUs."""
        result = self._result
        settings = (result.adapter_settings if result.kind == "adapter" else result.settings).replace(
            **_FOR_INFERENCE,
            base_model=result.model_path(side),
            quantization=self.quantization,
            backend=self.backend,
            precision=self._precision,
        )
        plan, cards = _plan(settings), this_machine().gpus
        if _ROOM_TO_WORK * plan.memory.weight_bytes > plan.device_budget and cards > 1:
            plan = _plan(settings.replace(gpus=cards, sharding=LAYERS.name))
        needed, usable = _ROOM_TO_WORK * plan.memory.weight_bytes, plan.device_budget * plan.settings.gpus
        if needed > usable:
            raise TooBigToLoad(needed, usable, self.quantization)
        return plan

    @property
    def _was_trained_by_mlx(self) -> bool:
        return self._result.kind == "adapter" and self._result.record.get("backend") == "mlx"

    def _usual_backend(self) -> str:
        needs_it = self.quantization != "none" and not is_installed("bitsandbytes") and self._result.kind != "delta"
        return "mlx" if (self._was_trained_by_mlx or needs_it) and is_installed("mlx_lm") else "transformers"

    def _load(self, side: Side) -> "Model":
        plan, result = self.plan(side), self._result
        files = result.tuned_files() if result.kind == "delta" and side == "tuned" else None
        adapter = result.folder if result.kind == "adapter" else None
        quantized = f", on a {self.quantization} base" if self.quantization != "none" else ""
        if plan.memory.keeps_int4:
            quantized = ", on a base whose experts are in INT4 as they ship"
        what = result.folder if side == "tuned" else result.base_model
        say(f"Loading {what} with {self.backend}, in {plan.precision}{quantized}.")
        if self.backend != "mlx":
            return _in_torch(plan, result.config(side), adapter, files)
        from ..train.mlx_backend import MlxBackend

        model = MlxBackend(plan, result.config(side))
        model.load_to_ask(adapter)
        return model


def _in_torch(plan: Plan, config: Any, adapter: Path | None, files: "WeightFiles | None") -> "TorchBackend":
    from ..train.torch_backend import TorchBackend

    model = TorchBackend(plan, config, Ranks())
    model.load_to_ask(adapter, files)
    return model


def _plan(settings: Settings) -> Plan:
    plan = make_plan(find_architecture(settings), settings, find_machine(settings), settings.max_seq_length)
    return plan.with_layout(sharding=(settings.named_sharding or ONE_DEVICE).name)
