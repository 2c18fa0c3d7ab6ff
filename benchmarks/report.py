"""What every benchmark prints."""

from importlib.metadata import version

from polyvote.common.machine import processor, usable_cores


def print_machine(*packages):
    model = next((line for line in processor().splitlines() if line.startswith("model name")), ":")
    bf16 = "with" if "bf16" in processor() else "WITHOUT"
    libraries = ", ".join(f"{name} {version(name)}" for name in packages)
    print(f"{usable_cores()} cores of{model.partition(':')[2]}, {bf16} bf16; {libraries}\n")


def print_table(header, rows):
    """In Markdown, ready for the docs."""
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)
