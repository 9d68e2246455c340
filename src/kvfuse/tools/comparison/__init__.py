"""Comparing a rewritten model's logits with those of its original under stock ONNX Runtime."""

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from ... import store
from ...cache.copying import padding_of
from ...cache.signature import Signature
from ...engine.settings import position_limits
from ...engine.text.tokenizer import companions_folder
from ...format import files, paths
from ...format.errors import Error
from ...format.graph import attribute
from ...format.layout import METADATA_KEY, Layout, read_layout
from ...format.ops import DOMAIN, LOCATE
from ...session import devices, opening, runtime
from ..defaults import PROMPT_TOKENS
from . import quantisers
from .conversations import Conversations, Logits
from .far import FarSteps
from .limits import IN_PLACE, UNROUNDED, judge
from .reference import Reference, edited
from .result import Check, Verification

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

__all__ = ["PROMPT_TOKENS", "Check", "Verification", "verify"]


def verify(
    original: paths.StrPath,
    rewritten: paths.StrPath,
    device: str = "auto",
    tolerance: float | None = None,
    prompt_tokens: int = PROMPT_TOKENS,
) -> Verification:
    """Runs both models through a prompt, later steps, a left-padded batch and far positions.

    The rewritten one runs three times: copying and in place on `device`, and with no library.
    `tolerance` is the relative error allowed: by default 1e-4, or a few times what rounding alone
    does to the original. A checkpoint or an id stands for torch's export of it as `original`, and
    for the built model as `rewritten`.
    """
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 < tolerance < math.inf):
        raise Error(f"tolerance must be a positive number, not {tolerance!r}")
    if not isinstance(prompt_tokens, int | np.integer) or prompt_tokens < 1:
        raise Error(f"prompt_tokens must be positive and whole, not {prompt_tokens!r}")
    chosen = devices.choose(device).id
    source, result = store.original(store.find(original)), store.onnx_file(rewritten)
    before, after = files.load(source), files.load(result)
    files.open_external_data(source, before)
    layout = _layout(before, after)
    session = opening.session(result, chosen)
    signature, skipped = Signature(session), {}

    has_gqa = any(node.op_type == "GroupQueryAttention" for node in before.graph.all_nodes())
    near = Conversations(signature, layout, prompt_tokens, has_gqa and not layout.unfused_layers)
    try:
        near.new_cache(session, 1, 1)
    except Error as error:
        skipped[IN_PLACE] = str(error)
    limit = position_limits.position_limit(companions_folder(source), signature.logits.shape[-1])
    far = FarSteps(before, after, layout, limit)
    runs_alone = IN_PLACE not in skipped and bool(
        padding_of(signature, layout) == "right" or layout.rotary_switch or layout.mixes_rows
    )
    reference = Reference(source, before, after, (near, far), runs_alone)

    def copying(opened: "InferenceSession") -> Logits:
        return near.copying(opened) | far.play(opened)

    def unrounded() -> Logits:
        with edited(result, reference.unrounding) as path:
            # Only the function bodies apply scales to a cache of floats.
            if quantisers.eight_bit_inputs(after):
                return copying(opening.stock_session(path))
            options = runtime.onnxruntime().SessionOptions()
            options.log_severity_level = runtime.FATAL_ONLY  # it warns of what the edits did
            return copying(opening.session(path, "cpu", options))

    runs: dict[str, Callable[[], Logits]] = {
        "copying": lambda: copying(session),
        IN_PLACE: lambda: near.in_place(session) | far.play(session, in_place=True),
        "no library": lambda: copying(opening.stock_session(result)),
    }
    if reference.unrounding:
        runs[UNROUNDED] = unrounded
    logits, failed_runs = {}, {}
    for mode in [mode for mode in runs if mode not in skipped]:
        try:
            logits[mode] = runs[mode]()
        except Error as error:
            failed_runs[mode] = str(error)
    verification = judge(chosen, logits, reference, tolerance)
    verification.failed_runs = failed_runs
    verification.skipped = near.skipped | far.skipped | skipped
    verification.far_lengths = sorted(place.positions for place in far.places)
    return verification


def _layout(original: ir.Model, rewritten: ir.Model) -> Layout:
    if METADATA_KEY in original.metadata_props and METADATA_KEY not in rewritten.metadata_props:
        raise Error("name the original first, and then the rewritten model")
    if DOMAIN in rewritten.opset_imports and METADATA_KEY not in rewritten.metadata_props:
        raise Error("only decoders can be verified, and no attention layer of this model is fused")
    layout = read_layout(rewritten.metadata_props)
    for kind in ("inputs", "outputs"):
        old, new = ([v.name for v in getattr(model.graph, kind)] for model in (original, rewritten))
        weights = original.graph.initializers.keys() | rewritten.graph.initializers.keys()
        if different := sorted({*old} - weights ^ {*new} - weights):
            raise Error(f"these are different models: only one has the {kind[:-1]} {different[0]}")
    # It is fed as a model that runs in place is, even if a second reader of a cache prevents that.
    return replace(layout, in_place=True) if any(map(_counts_tokens, rewritten.graph)) else layout


def _counts_tokens(node: ir.Node) -> bool:
    return LOCATE.matches(node) and bool(
        attribute(node, "mask_counts") or LOCATE.input(node, "seqlens_k")
    )
