"""Where a model's weights, gradients and optimizer state live: on one device, or spread by DDP, FSDP2 or ZeRO."""

from ..planner.plan import Plan
from ..ranks import Ranks
from .local import DataParallel, Engine, LayersOverCards


def make_engine(plan: Plan, ranks: Ranks) -> Engine:
    sharding = plan.layout.sharding
    if sharding.startswith("zero"):
        from .zero import Zero

        return Zero(plan, ranks)
    if sharding == "fsdp":
        from .fsdp import FullySharded

        return FullySharded(plan, ranks)
    return {"none": Engine, "ddp": DataParallel, "layers": LayersOverCards}[sharding](plan, ranks)
