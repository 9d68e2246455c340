"""kvfuse inside AMD's wheels of ONNX Runtime, on the simulator. `python -m tests.rocm` runs it."""
