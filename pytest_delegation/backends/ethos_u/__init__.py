"""Arm Ethos-U55, U65 and U85: boards, Vela, the TOSA reference model and the FVP."""
