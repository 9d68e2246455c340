"""The chips that kvfuse targets, and has not run on."""

from typing import NamedTuple


class Chip(NamedTuple):
    name: str
    multiprocessors: int  # of a typical card; the planner sizes kernels by it
    wave: int
    shared_bytes: int = 64 << 10  # of a block

    @property
    def matrix_instruction(self):
        return "v_mfma_f32_16x16x16" if self.wave == 64 else "v_wmma_f32_16x16x16"


CHIPS = [
    Chip("gfx90a", 104, 64),
    Chip("gfx942", 304, 64),
    Chip("gfx950", 256, 64, 160 << 10),
    Chip("gfx1100", 48, 32),
    Chip("gfx1151", 20, 32),
    Chip("gfx1201", 32, 32),
]
# A T4, an A100, an RTX 4090 and an RTX 5090.
NVIDIA_CHIPS = [
    Chip("sm_75", 40, 32),
    Chip("sm_80", 108, 32),
    Chip("sm_89", 128, 32),
    Chip("sm_120", 170, 32),
]
