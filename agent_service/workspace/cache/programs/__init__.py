"""Programs that run in a sandbox. Each is one file, on the standard library alone.

Their public functions take and give JSON values, and start in the workspace.
"""
