"""compressed-tensors: packed integers with 16-bit activations (W4A16, W8A16), or fp8."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ...format import streamed
from ...format.errors import Error
from ..checkpoint import Checkpoint
from ..config import Config
from .blocks import WORDS, Coded, Format, Groups, group_size
from .fp8 import Fp8

_PACKED, _FLOATS = "pack-quantized", ("float-quantized", "naive-quantized")


class _Scheme(NamedTuple):
    groups: Groups
    is_symmetric: bool


def format_of(settings: Config) -> Format:
    for name in filter(settings.get, ("kv_cache_scheme", "transform_config")):
        raise settings.unimplemented(name)
    settings.section("sparsity_config").one_of("format", ["dense"], "dense")
    is_packed = settings.one_of("format", [_PACKED, *_FLOATS]) == _PACKED
    listed = settings.section("config_groups")
    schemes = [listed.section(name) for name in listed.unread()]
    for scheme in schemes:
        refused = ["output_activations", *["input_activations"] * is_packed]
        for name in filter(scheme.get, refused):
            raise scheme.unimplemented(name)
    weights = [scheme.section("weights") for scheme in schemes]
    if is_packed:
        return Packed(list(map(_packed_scheme, weights)))
    for each in weights:
        each.one_of("type", ["float"], "int")
        each.one_of("strategy", ["tensor", "channel", "block"], "tensor")
        each.one_of("symmetric", [True], True)
    if len(formats := {Fp8.of(each, "block_structure") for each in weights}) != 1:
        raise settings.unimplemented("config_groups", "it has one size of tile")
    return formats.pop()


def _packed_scheme(weights: Config) -> _Scheme:
    weights.one_of("type", ["int"], "int")
    weights.one_of("strategy", ["group", "channel"], "group")
    groups = Groups(weights.one_of("num_bits", [4, 8]), group_size(weights))
    return _Scheme(groups, weights.flag("symmetric", True))


@dataclass(frozen=True)
class Packed:
    """A word holds the codes of neighbouring inputs. They and the zero points are unsigned."""

    schemes: Sequence[_Scheme]
    skipped = ()

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        return f"{module}.weight_packed" in checkpoint

    def read(self, checkpoint: Checkpoint, module: str, rows: int, columns: int) -> Coded:
        name = f"{module}.weight"
        groups, is_symmetric = self._scheme_of(checkpoint, name, columns)
        count, zero_points = groups.count(columns), None
        stated = checkpoint.take(f"{name}_shape", [2], (*WORDS, ir.DataType.INT64))
        if (shape := streamed.reader(stated)(0, 2).tolist()) != [rows, columns]:
            wanted = f"the config calls for {[rows, columns]}"
            raise Error(f"{checkpoint.folder}: {name} is {shape}, but {wanted}")
        if not is_symmetric:
            zeros = checkpoint.take(f"{name}_zero_point", [groups.words(rows), count], WORDS)
            zero_points = streamed.transposed(groups.unpacked(streamed.transposed(zeros), rows))
        return groups.coded(
            checkpoint.take(f"{name}_packed", [rows, groups.words(columns)], WORDS),
            columns,
            checkpoint.take(f"{name}_scale", [rows, count]),
            zero_points,
            groups.order(checkpoint, f"{name}_g_idx", columns),
        )

    def _scheme_of(self, checkpoint: Checkpoint, name: str, columns: int) -> _Scheme:
        """The one that gives tensors like these."""
        widths = [checkpoint.shape(f"{name}_{part}")[1:] for part in ("packed", "scale")]
        for scheme in self.schemes:
            groups, has_zeros = scheme.groups, f"{name}_zero_point" in checkpoint
            fits = widths == [[groups.words(columns)], [groups.count(columns)]]
            if fits and scheme.is_symmetric != has_zeros:
                return scheme
        raise Error(f"{checkpoint.folder}: the tensors of {name} fit none of the config_groups")
