"""The operator's A2A peers, as tools. Importing these modules needs the extra `a2a`."""
