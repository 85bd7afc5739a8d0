"""Running a queue of independent tasks: which goes where, and what a lost host or a busy GPU means for them."""
