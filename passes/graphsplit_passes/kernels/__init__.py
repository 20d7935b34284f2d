"""What Triton kernels are built from, here and in `qwen4exp`. docs/kernels.md has their rules."""
