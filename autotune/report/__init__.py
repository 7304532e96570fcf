"""Tell the result: findings, the terminal output, the HTML page and exports."""
