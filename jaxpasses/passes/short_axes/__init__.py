"""Keep each position of a short axis in an array of its own."""
