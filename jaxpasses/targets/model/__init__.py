"""What XLA makes of an equation, and how long that takes."""
