"""The comparison of a measurement with its target."""

import operator

_RELATIONS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge}


def compare_with_target(
    value: float, relation: str, bound: float, prefix: str = ""
) -> dict[str, str]:
    """Return the columns `target` and `status`, each after `prefix`. NaN misses every target."""
    status = "met" if _RELATIONS[relation](value, bound) else "MISSED"
    return {f"{prefix}target": f"{relation} {bound:.4g}", f"{prefix}status": status}
