"""What `transfer` does on a disk. This code travels to the hosts, and the launcher uses it on its own disk too."""
