"""The user's model: its methods, inputs, data and state."""
