"""`export --with-preprocessing`: a file that maps uint8 RGB pixels of any size to probabilities. It needs no torch."""
