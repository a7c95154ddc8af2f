"""The parts of the store that only PostgreSQL has."""
