"""The questions that a pass answers. `measure.py` lists the checks, and `verdict.py` judges."""
