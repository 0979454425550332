"""XNNPACK, ExecuTorch's delegate for application processors."""
