"""The built-in strategies. They are ordinary plugins, found through entry points."""
