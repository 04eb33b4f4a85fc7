"""The contracts between the layers: plans, weight formats and errors."""
