"""The forward pass, and building it from a checkpoint."""
