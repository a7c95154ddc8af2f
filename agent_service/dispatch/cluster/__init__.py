"""Several replicas as one service, on PostgreSQL and Temporal. One machine never imports this."""
