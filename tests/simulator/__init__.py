"""A library that poses as ROCm, so that the HIP back end and its kernels run with no GPU."""
