"""`polyvote serve`, and the commands that help to run a server."""

import dataclasses
import os
import shlex

import typer

from polyvote.app.cli.ensembles import report_abandoned_runs
from polyvote.app.cli.flags import Json
from polyvote.app.cli.output import print_json, print_table
from polyvote.app.parsing import parse_replicas
from polyvote.app.progress import say
from polyvote.app.settings import ClusterSettings, Home, Limits, Monitoring, ServerSettings
from polyvote.common.errors import InvalidInputError, StorageError
from polyvote.common.options import EngineOptions


def serve(
    settings: ServerSettings,
    options: EngineOptions,
    limits: Limits,
    monitoring: Monitoring,
    home: Home,
    cluster: ClusterSettings,
) -> None:
    """Serve the registry over HTTP."""
    if cluster.ray:
        return _serve_on_ray(
            cluster.ray,
            parse_replicas(cluster.replicas),
            settings,
            options,
            limits,
            monitoring,
            home,
        )
    if cluster.replicas:
        raise InvalidInputError("--replicas needs --ray; `--ray local` starts a cluster here")
    from polyvote.app.server.run import run_server

    return run_server(home.registry(), settings, options, limits, monitoring)


def _serve_on_ray(
    address: str,
    counts: range,
    settings: ServerSettings,
    options: EngineOptions,
    limits: Limits,
    monitoring: Monitoring,
    home: Home,
) -> None:
    from polyvote.app.credentials import credentials_for
    from polyvote.app.server.monitoring import configure_logging
    from polyvote.app.server.run import open_port
    from polyvote.common.cluster import LOCAL, connected
    from polyvote.common.records import Reference

    if address != LOCAL and not (home.database_url and home.store_url):
        raise InvalidInputError(
            "replicas on other machines need a shared registry: set POLYVOTE_DATABASE_URL and "
            "POLYVOTE_STORE_URL, or use `--ray local`"
        )
    # Ray would share a port with another of its proxies, and split the clients between them.
    if address == LOCAL:
        open_port(settings.host, settings.port).close()
    registry = home.registry()
    if settings.ensemble:  # a slip in the name should not take a deployment to show
        registry.look_up(Reference.parse(settings.ensemble))
    credentials = credentials_for(settings, registry.home)
    # Each machine of a cluster keeps its cache in its own home.
    theirs = dataclasses.replace(home, home=registry.home if address == LOCAL else None)
    configure_logging()
    with connected(address, registry.home, logs=True):
        from polyvote.app.server.ray_serve import run_replicas

        run_replicas(theirs, settings, options, limits, monitoring, credentials, counts)


def doctor(home: Home, as_json: Json = False) -> None:
    """Run a small model on each engine and device, and say why any does not work."""
    from polyvote.common.files import find_home
    from polyvote.common.machine import usable_cores, usable_memory_bytes
    from polyvote.engines.validation import diagnose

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
    report_abandoned_runs(find_home(home.home))
    if not any(finding.works for finding in findings):
        raise typer.Exit(1)


def token(home: Home, as_json: Json = False) -> None:
    """Print the admin and feedback tokens, and the API key that guards a shared server."""
    from polyvote.app.credentials import generated_secret

    folder, secrets = home.folder(), {}
    for name in ("admin_token", "api_key", "feedback_token"):
        try:
            given = os.environ.get(f"POLYVOTE_{name.upper()}")
            secrets[name] = given or generated_secret(folder, name)
        except StorageError as error:  # a read-only home may hold only some of them
            say(f"There is {error}.")
    if not secrets:
        raise typer.Exit(1)
    if as_json:
        print_json(secrets)
    else:
        for name, secret in secrets.items():
            print(f"POLYVOTE_{name.upper()}={shlex.quote(secret)}")
