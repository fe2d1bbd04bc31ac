"""Spellings of `conv_general_dilated`."""
