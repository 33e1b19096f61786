"""How many machines a team's traffic needs, by simulating its queue with the times that runs measured."""
