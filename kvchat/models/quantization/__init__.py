"""Makes quantised weights from a checkpoint, and keeps them on disk. formats.py says what the codes mean."""
