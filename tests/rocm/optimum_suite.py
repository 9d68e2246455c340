"""kvfuse.optimum under onnxruntime-rocm."""

import pytest
import torch

from kvfuse.optimum import ORTModelForCausalLM
from tests.released.test_released import FIRST, Released
from tests.support.provider.hosted import RELEASED

ROCM = "ROCMExecutionProvider"
MISTRAL = Released(RELEASED / "float32")
PROMPT = torch.tensor(MISTRAL.tokens[:, :FIRST])


def load(**options):
    return ORTModelForCausalLM.from_pretrained(MISTRAL.folder, **options)


@pytest.mark.parametrize("options", [{}, {"device": "gpu"}], ids=str)
def test_it_generates_the_originals_tokens(options):
    model = load(**options)
    assert (model.provider, model.device.type) == (ROCM, "cpu")
    tokens = model.generate(PROMPT, max_new_tokens=8, eos_token_id=None, pad_token_id=0)
    assert tokens.tolist() == MISTRAL.tokens[:, : FIRST + 8].tolist()


def test_beams_of_a_padded_batch_are_the_cpus():
    ids = torch.cat([PROMPT, PROMPT.flip(1)])
    mask = torch.ones_like(ids)
    mask[1, :2] = 0
    options = {"attention_mask": mask, "num_beams": 3, "max_new_tokens": 6, "pad_token_id": 0}
    on_gpu, on_cpu = (load(device=each).generate(ids, **options) for each in ("gpu", "cpu"))
    assert on_gpu.tolist() == on_cpu.tolist()
