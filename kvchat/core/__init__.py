"""The contracts between the layers: plans, weight formats, errors, and forms of text."""
