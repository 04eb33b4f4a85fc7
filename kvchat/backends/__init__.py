"""Back ends compute; strategies only place and select."""
