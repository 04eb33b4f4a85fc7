"""GGUF files, as a second source of a config, tensors and a tokenizer."""
