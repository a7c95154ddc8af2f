"""Previews: a browser's way to an HTTP server in a sandbox."""
