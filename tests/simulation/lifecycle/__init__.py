"""The real supervisor, agents and channel, on a virtual clock and a virtual network, under seeded faults.

Stood in for: the operating system, ssh, the workers, and the sockets among the agents.
"""
