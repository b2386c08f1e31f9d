"""Reports on run directories: an HTML page, a CSV file and tables in the terminal."""
