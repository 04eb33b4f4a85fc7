"""OpenAI's protocol over HTTP, as a client of the public API."""
