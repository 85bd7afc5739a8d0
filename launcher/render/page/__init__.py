"""`launch report --html`: one page without scripts, which loads nothing."""
