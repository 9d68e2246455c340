"""The AMD chips that kvfuse targets."""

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
