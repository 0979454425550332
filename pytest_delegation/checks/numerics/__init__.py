"""Does the lowered program compute what the quantized model does?"""
