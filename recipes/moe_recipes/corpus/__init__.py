"""From the user's text to windows of tokens."""
