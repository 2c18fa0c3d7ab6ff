"""`polyvote serve`, and the commands that help to run a server."""

import os
import shlex

import typer

from app.cli.flags import Home, Json
from app.cli.output import print_json, print_table
from app.settings import Limits, ServerSettings
from polyvote.options import EngineOptions


def serve(settings: ServerSettings, options: EngineOptions, limits: Limits, home: Home) -> None:
    """Serve the registry over HTTP."""
    from app.server.run import run_server

    run_server(home.registry(), settings, options, limits)


def doctor(as_json: Json = False) -> None:
    """Run a small model on each engine and device, and say why any does not work."""
    from polyvote.engines.diagnosis import diagnose
    from polyvote.machine import usable_cores, usable_memory_bytes

    findings, cores, memory_mb = diagnose(), usable_cores(), usable_memory_bytes() >> 20
    if as_json:
        print_json({"cores": cores, "memory_mb": memory_mb, "engines": findings})
    else:
        print(f"This process may use {cores} core(s) and {memory_mb:,} MB.")
        print_table(
            ("engine", "device", "result"),
            (
                (
                    f.engine,
                    f.device,
                    f"works in {', '.join(f.precisions)}" if f.works else f.problem,
                )
                for f in findings
            ),
        )
    if not any(finding.works for finding in findings):
        raise typer.Exit(1)


def token(home: Home, as_json: Json = False) -> None:
    """Print the admin token, and the API key that guards a server on any address but loopback."""
    from app.credentials import generated_secret

    folder = home.registry().home
    secrets = {
        name: os.environ.get(f"POLYVOTE_{name.upper()}") or generated_secret(folder, name)
        for name in ("admin_token", "api_key")
    }
    if as_json:
        print_json(secrets)
    else:
        for name, secret in secrets.items():
            print(f"POLYVOTE_{name.upper()}={shlex.quote(secret)}")
