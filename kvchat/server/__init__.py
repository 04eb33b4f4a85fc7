"""OpenAI's, Anthropic's and llama.cpp's protocols over HTTP, as a client of the public API."""
