"""The clients. `workcell` exports their public names."""
