"""Any other ExecuTorch backend, through the partitioner that the user gives."""
