"""Run the user's code in child processes, called hosts, and talk to their ranks."""
