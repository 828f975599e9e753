"""The `normcheck` command."""
