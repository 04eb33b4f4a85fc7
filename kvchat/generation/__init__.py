"""From requests to replies: scheduling, sampling and drafting."""
