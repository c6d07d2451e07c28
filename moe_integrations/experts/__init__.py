"""The networks that tokens are routed to, and how they are cut among ranks."""
