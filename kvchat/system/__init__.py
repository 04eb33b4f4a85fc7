"""Memory, cores, signals and files."""
