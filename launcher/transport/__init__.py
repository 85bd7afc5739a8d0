"""Start the agent on a host and return a byte stream to it."""
