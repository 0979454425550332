"""VGF, the format in which Arm's GPUs with neural accelerators take a model through Vulkan."""
