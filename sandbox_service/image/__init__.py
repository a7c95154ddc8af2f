"""The default image, and the scripts that run on an image's own programs."""
