"""The web dashboard. Pages are rendered here; their buttons and forms post to the REST routes."""
