"""What callers pass to a cache, checked and made into NumPy arrays."""

import reprlib
import sys
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..format.errors import Error
from .sampler import Sampler
from .signature import Tensor
from .slots import Flags, Integers


def positive(name: str, value: object) -> int:
    if type(value) is int and value > 0:  # the check of other types is slow
        return value
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise Error(f"{name} must be a positive integer, not {reprlib.repr(value)}")
    return int(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise Error(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def integers(name: str, value: ArrayLike) -> Integers:
    numbers = array(name, value)
    if numbers.dtype.kind not in "iu" or not numbers.size:
        raise Error(f"{name} must be one or more integers, not {reprlib.repr(value)}")
    return numbers.astype(np.int64)


def row_numbers(rows: ArrayLike, batch: int) -> Integers:
    indices = integers("rows", rows)
    if indices.ndim != 1 or indices.min() < 0 or indices.max() >= batch:
        raise Error(
            f"rows are numbered 0 to {batch - 1}, and come in a list; not {reprlib.repr(rows)}"
        )
    return indices


def sampler(value: object) -> Sampler:
    """With its noise fixed for one call."""
    if not isinstance(value, Sampler):
        raise Error(
            f"sampler must be a kvfuse.Sampler, not {reprlib.repr(value)}; Sampler() is greedy"
        )
    return value if value.is_greedy else value.seeded()


def token_ids(
    input_ids: ArrayLike, attention_mask: ArrayLike | None, batch: int, vocabulary: int
) -> tuple[Integers, Flags | None]:
    ids = array("input_ids", input_ids)
    if ids.ndim != 2 or len(ids) != batch or not ids.size:
        raise Error(f"input_ids must have the shape [{batch}, tokens], not {ids.shape}")
    if ids.dtype.kind not in "iu":
        raise Error(f"input_ids must be integers, not {ids.dtype}")
    ids = np.ascontiguousarray(ids, np.int64)
    if (real := _real(attention_mask, ids.shape)) is not None:
        ids = ids * real  # padding may hold any id
    # ORT counts a negative id from the end, and a quantised table takes any id.
    if not 0 <= (worst := ids.item(ids.view(np.uint64).argmax())) < vocabulary:
        raise Error(f"token id {worst} is outside the vocabulary of {vocabulary}")
    return ids, real


def embeddings(
    given: ArrayLike, attention_mask: ArrayLike | None, batch: int, tensor: Tensor
) -> tuple[NDArray[Any], Flags | None]:
    values, width = array(tensor.name, given), tensor.shape[2]
    is_shaped = values.ndim == 3 and values.shape[::2] == (batch, width) and values.size
    if not is_shaped or not _is_float(values):
        raise Error(
            f"the model takes embeddings, floats of the shape [{batch}, tokens, {width}]; "
            f"not {values.dtype} of the shape {values.shape}"
        )
    if (real := _real(attention_mask, values.shape[:2])) is not None:
        values = np.where(real[..., None], values, np.zeros((), values.dtype))
    return _converted(values, tensor), real


def further_inputs(given: object, tensors: Mapping[str, Tensor]) -> dict[str, NDArray[Any]]:
    """Copies, in the model's types. `tensors` are the inputs that may be given."""
    if not isinstance(given, Mapping):
        raise Error(f"inputs must be a dict of names and arrays, not {reprlib.repr(given)}")
    arrays = {}
    for name, value in given.items():
        if name not in tensors:
            known = reprlib.repr(list(tensors)) if tensors else "none"
            raise Error(f"{name!r} is not one of the model's further inputs, which are {known}")
        tensor, values = tensors[name], array(name, value)
        if values.ndim != len(tensor.shape) or any(
            size not in (None, found)
            for size, found in zip(tensor.shape, values.shape, strict=True)
        ):
            raise Error(f"{name} must have the shape {list(tensor.axes)}, not {values.shape}")
        arrays[name] = _converted(values, tensor).copy()
    return arrays


def like(given: Any, result: NDArray[Any]) -> Any:
    return sys.modules["torch"].from_numpy(result).to(given.device) if _is_torch(given) else result


def array(name: str, value: Any) -> NDArray[Any]:
    if _is_torch(value):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise Error(f"{name} has rows of different lengths; pad them") from error
    except (TypeError, RuntimeError) as error:
        raise Error(f"{name} cannot be read as an array: {error}") from error


def _real(attention_mask: ArrayLike | None, shape: tuple[int, ...]) -> Flags | None:
    """None if there is no padding."""
    if attention_mask is None:
        return None
    mask = array("attention_mask", attention_mask)
    if mask.shape != shape:
        raise Error(
            f"attention_mask has the shape {mask.shape}, and input_ids {shape}; "
            "it covers only this step's tokens"
        )
    real: Flags = mask == 1
    if real.all():
        return None
    if not (real | (mask == 0)).all():
        raise Error("attention_mask must hold only 0 and 1")
    return real


def _converted(values: NDArray[Any], tensor: Tensor) -> NDArray[Any]:
    """Floats are rounded. Other numbers must keep their values."""
    dtype = tensor.type.numpy()
    if values.dtype.kind not in "iub" and not _is_float(values):
        raise Error(f"{tensor.name} must hold numbers, not {values.dtype}")
    with np.errstate(over="ignore", invalid="ignore"):
        converted = values.astype(dtype, order="C", copy=False)
    if not tensor.type.is_floating_point() and (converted != values).any():
        raise Error(f"{tensor.name} holds numbers that are no {dtype}")
    return converted


def _is_float(values: NDArray[Any]) -> bool:
    return "float" in values.dtype.name  # bfloat16 has no kind of its own


def _is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)
