"""What a user can choose for a launch."""
