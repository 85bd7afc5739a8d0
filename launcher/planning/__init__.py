"""Entries and inventories to a frozen plan. No I/O."""
