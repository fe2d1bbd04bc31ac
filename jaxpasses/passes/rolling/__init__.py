"""Turn the code that a Python loop leaves into a loop."""
