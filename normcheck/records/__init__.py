"""The plain data that passes between the steps: an expectation and a trace. Each can be kept in a folder."""
