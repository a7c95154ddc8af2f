"""Runs in a sandbox, on its own Python: keeps its Jupyter kernels, and runs cells on them.

The process outlives a restart or an upgrade of the service, so a request's key or an event's kind
keeps its meaning. The image chooses the Python, so this must run on 3.8.
"""
