"""How a call reaches the passes: its arguments, the function that jit traces, and its errors."""
