"""Telling the result: diagnosis, the terminal, the HTML page and exports."""
