"""The way on for a model that tree packing cannot serve."""

from dataclasses import replace

from ..console import warn
from ..planner.plan import Plan, make_plan


def without_tree(plan: Plan, reason: str) -> Plan:
    warn(f"Tree packing cannot serve this model exactly: {reason}. Training one sequence at a time instead.")
    kept = {"packing": "none", "sharding": plan.layout.sharding, "offload": plan.layout.offload}
    unpacked = make_plan(plan.model.architecture, plan.settings.model_copy(update=kept), plan.machine, plan.longest)
    return replace(plan, layout=unpacked.layout)
