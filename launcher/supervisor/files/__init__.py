"""How a run and its commands use `transfer`: over the hosts' connections, and with what is on record of other runs."""
