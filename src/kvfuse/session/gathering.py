"""Readying a model for a GPU provider of ORT's own."""

import warnings

import onnx_ir as ir

from ..format import programs
from ..format.errors import Error
from . import hosts, libraries


def check_provider(provider: str | None) -> None:
    """One file serves them all."""
    if provider not in (None, *hosts.HOSTS):
        raise Error(f"provider must be {' or '.join(hosts.HOSTS)}, not {provider!r}")


def gather(model: ir.Model) -> None:
    """Gathers the kvfuse nodes into Programs, which leaves the model fit only for saving."""
    declined = programs.gather(model, lambda text: libraries.call("KvfusePlan", text.encode()))
    if declined:
        more = f", and {len(declined) - 1} more" if len(declined) > 1 else ""
        warnings.warn(f"kvfuse has no GPU kernel for {declined[0]}{more}", stacklevel=3)
    if not any(node.domain == programs.DOMAIN for node in model.graph):
        hint = "has the model been through kvfuse rewrite?"
        warnings.warn(f"no node runs on kvfuse's GPU kernels; {hint}", stacklevel=3)
