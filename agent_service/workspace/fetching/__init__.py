"""The program that clones. It runs in a sandbox, on the toolbox's Python and the image's git.

It may import only the standard library and `workcell._common.history`, which is copied with it.
It holds no credential: the egress gate adds each to the requests for its own host.
"""
