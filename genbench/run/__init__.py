"""A run, from the user's options to a finished folder."""
