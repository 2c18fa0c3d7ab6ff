"""Keeps messages readable, whether they are about one file or thousands."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def some(items: Sequence[object], max_shown: int = 3) -> str:
    """The first few items, within a sentence."""
    shown = ", ".join(map(str, items[:max_shown]))
    return shown if len(items) <= max_shown else f"{shown} and {len(items) - max_shown:,} more"


def section(title: str, lines: Sequence[str], max_shown: int = 10) -> str:
    """A title with the first few lines indented below it."""
    shown = list(lines[:max_shown])
    if len(lines) > max_shown:
        shown.append(f"... and {len(lines) - max_shown:,} more")
    return "\n  ".join([f"{title}:", *shown])
