"""The `workcell` command."""
