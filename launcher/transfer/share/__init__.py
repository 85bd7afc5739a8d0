"""`--share`: which state of the shared files is the newest complete one, and giving that to every host."""
