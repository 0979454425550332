"""Run the command stream that Vela compiles for an Ethos-U55, U65 or U85. Start at `interpreter`.

This is written from Vela's source, and the files named in it lie under `ethosu/regor/` there. So it
is Vela's own description of the hardware, corrected where the test vectors that vendors ship for
their boards disagree. It has never run beside silicon. Operations run one after another, each
reading all its input before it writes. `races` and `limits` find what the hardware does otherwise.

It imports NumPy and Vela's weight decoder and nothing else, since a copy goes with `repro.py`.
"""
