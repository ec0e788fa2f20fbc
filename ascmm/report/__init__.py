"""What a person reads: tables for the terminal, an HTML page, and the trials as a DataFrame."""
