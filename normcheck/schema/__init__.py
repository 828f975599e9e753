"""What is asked and answered, as the documents of the API and of `--json`."""
