"""The child processes in which runtimes run: how they start, what they are asked, and the limits that hold them."""
