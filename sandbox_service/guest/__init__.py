"""PID 1 of every sandbox. It runs on the toolbox's Python, with the standard library only.

Each import costs every sandbox start-up time and memory, so there is no asyncio, dataclasses or
typing here.
"""
