"""All that the package patches in torch, torchao, ExecuTorch and Python, and their messages."""
