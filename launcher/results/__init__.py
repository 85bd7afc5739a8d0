"""The public names for how a run went: its outcome, its cause and the fields of its report."""
