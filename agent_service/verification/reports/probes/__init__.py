"""The code that is copied into a sandbox to record its test runners' results.

It imports only the standard library. What a project's own Python loads (`python/`, `hooks`,
`record` and the probes of pytest and unittest) must run on 3.7; the rest runs on the toolbox's.
"""
