"""What the passes fuse and what they leave, against the original under stock ONNX Runtime."""
