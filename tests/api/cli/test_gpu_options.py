"""--graphs, --blas and --monokernel reach the session that a command opens."""

import pytest

from fixtures.exports import export
from tests.simulator.trace import tracing


@pytest.fixture
def generate(command, monkeypatch):
    for name in ("GRAPHS", "BLAS", "MONOKERNEL"):
        monkeypatch.setenv(f"KVFUSE_{name}", "")  # so that it is put back

    def run(*options):
        arguments = export("genai-fp32"), "one two " * 12, "--device=gpu", "--max-tokens=4"
        with tracing() as trace:
            outcome = command("generate", *arguments, *options)
        return outcome, {*trace.kinds(), *trace.functions()}

    return run


@pytest.mark.simulator
def test_they_change_what_runs_and_not_the_text(generate):
    usual, ran = generate()
    assert {"graph_launch", "gemm"} <= ran
    assert "monokernel" not in ran
    other, ran = generate("--graphs=off", "--blas=off", "--monokernel=on")
    assert {"project_tiles", "monokernel"} <= ran
    assert not {"graph_launch", "gemm"} & ran
    assert (other.status, other.out) == (0, usual.out)


def test_a_wrong_value_is_a_wrong_option(command):
    assert command("bench", "model", "--blas=on").status == 2
