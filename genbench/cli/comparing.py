"""The command that sets runs side by side."""

COMMANDS = ()
