"""The programs that clone, and upload LFS files, on the toolbox's Python and the image's git.

They may import only the standard library and `workcell._common.history`, which is copied with them.
The clone holds no credential: the egress gate adds each to the requests for its own host.
"""
