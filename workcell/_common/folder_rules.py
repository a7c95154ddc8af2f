"""What may be uploaded of a folder, from a client or from the console."""

MAX_FOLDER_BYTES = 1024**3

LEFT_OUT = (
    *(".env", ".env.*", "!.env.example", "!.env.sample", "!.env.template"),
    *("__pycache__/", ".venv/"),
)
"""In .gitignore's syntax. Left out unless git tracks them, even where no rule ignores them."""
