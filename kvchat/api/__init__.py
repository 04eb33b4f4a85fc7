"""What users call: load a model, then complete, stream and converse."""
