"""Takes tokens to their experts, wherever those are, and brings the results back."""
