"""Results and dumps as pages, tables and files."""
