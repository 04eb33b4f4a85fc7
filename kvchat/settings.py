"""What load() can be told. Nothing here imports torch."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
BACKENDS = ("auto", "native", "cuda", "torch")
QUANTIZATIONS = ("none", "q8", "q4")
KV_DTYPES = ("auto", "f32", "f16", "bf16", "q8")
