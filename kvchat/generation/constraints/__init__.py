"""Holds a reply to a schema, a pattern, a grammar or a tool call."""
