"""`--share`: which state of the shared files is the newest whole one, and giving that to every host."""
