"""What tasks that name the same space remember of each other."""
