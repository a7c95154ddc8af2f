"""Builds the `.git` that a sandbox gets, from a user's folder or from a clone. It all blocks.

The package is also copied into the sandbox that clones, so it may use only the standard library.
"""
