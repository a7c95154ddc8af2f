"""What both the clients and the services need."""
