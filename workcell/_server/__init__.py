"""What both services are built from."""
