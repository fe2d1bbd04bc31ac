"""Code that several passes put into a program."""
