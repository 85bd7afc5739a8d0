"""Workers' bytes to whole, tagged lines on a terminal that may block."""
