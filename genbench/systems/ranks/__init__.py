"""Several processes, on one machine or many.

The leader is the genbench command: it holds LoadGen, the clock and the run folder, and no model. Every rank is
a child process on one device. The ranks of a replica talk over torch.distributed. The leader talks to each rank
over a socket, which, unlike a collective, tells at once when its other end has died.
"""
