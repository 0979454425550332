"""Does the quantized model still do what the float model does?"""
