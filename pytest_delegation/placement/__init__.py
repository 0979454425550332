"""Does every op run on the accelerator, and would those on the CPU work there?"""
