"""Text to entries with line numbers."""
