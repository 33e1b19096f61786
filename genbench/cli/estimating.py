"""The command that projects a run's time, memory and cost."""

COMMANDS = ()
