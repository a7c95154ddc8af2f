"""Small repository tasks with hidden checks, for comparing models. See docs/operate/eval.md."""
