"""What the model is called with: the example, its layouts and the calibration data."""
