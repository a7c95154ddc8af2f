"""Bounds on one check's reports. The collector stops just past them, and the service refuses."""

MAX_BYTES = 64 << 20
MAX_FILES = 20_000
MAX_SOURCES = 200_000
