"""Other formats, encodings and layouts, turned into the plain rows that a script reads."""
