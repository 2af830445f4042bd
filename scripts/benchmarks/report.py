"""How figures are printed and saved."""

import json
import statistics
from pathlib import Path
from typing import Any

_figures: dict[str, dict[str, Any]] = {}


def spread(values: list[float], digits: int = 0) -> str:
    """The median of some rounds, with their range."""
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def verdict(values: list[float], target: float, unit: str = "", digits: int = 0, most: bool = False) -> str:
    """Whether the median reaches a target, or with most, stays within it."""
    median = statistics.median(values)
    met = median <= target if most else median >= target
    return f"target {'at most ' if most else ''}{target:,.{digits}f}{unit}: {'met' if met else 'MISSED'}"


def record(key: str, title: str, unit: str, values: dict[str, list[float]], **more: object) -> None:
    """Keeps a figure for save: each contender's value in each round."""
    rounded = {name: [float(f"{value:.5g}") for value in each] for name, each in values.items()}
    _figures[key] = {"title": title, "unit": unit, "values": rounded, **more}


def save(path: Path) -> None:
    """Adds the recorded figures to a JSON file, in place of earlier ones with their keys."""
    earlier = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(earlier | _figures, indent=1) + "\n")
