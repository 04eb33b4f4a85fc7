"""The KV cache: what a strategy is, and how its calls become passes."""
