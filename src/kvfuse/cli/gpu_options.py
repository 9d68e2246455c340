"""The GPU's options, which every command with a --device has."""

import functools
import inspect
import os
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any

import typer

Use = StrEnum("Use", ["auto", "on", "off"])
UseIfAble = StrEnum("UseIfAble", ["auto", "off"])


def _option(name: str, values: Any, default: str, meaning: str) -> inspect.Parameter:
    option = typer.Option(help=meaning, show_default=default, rich_help_panel="On a GPU")
    annotation = Annotated[values | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


OPTIONS = [
    _option("graphs", Use, "auto", "Replay a repeated step as one graph."),
    _option("blas", UseIfAble, "auto", "Give a prompt's products to the vendor's BLAS."),
    _option("monokernel", Use, "off", "Run a token's step as a single launch."),
]


def with_gpu_options(command: Callable[..., None]) -> Callable[..., None]:
    """They reach each session that the command opens through the environment."""
    signature = inspect.signature(command)
    if "device" not in signature.parameters:
        return command

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        for option in OPTIONS:
            if value := arguments.pop(option.name):
                os.environ[f"KVFUSE_{option.name.upper()}"] = value.value
        command(**arguments)

    extended = signature.replace(parameters=[*signature.parameters.values(), *OPTIONS])
    run.__annotations__ = {each.name: each.annotation for each in extended.parameters.values()}
    vars(run)["__signature__"] = extended
    return run
