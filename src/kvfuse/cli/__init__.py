"""The `kvfuse` command."""

import logging
import sys
import warnings

import typer

from ..format.errors import Error
from .generate import generate
from .terminal import note
from .tools import bench, doctor, inspect, rewrite, verify

app = typer.Typer(
    help="Makes exported ONNX language models decode at the speed of memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, rewrite, inspect, verify, bench, doctor):
    app.command()(command)


def main() -> None:
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # it warns of damage that we then name
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    try:
        app(prog_name="kvfuse")
    except (Error, OSError) as error:
        note(f"error: {error}")
        sys.exit(1)
