"""Says what this machine has, and why a model's custom nodes would not load on it."""
