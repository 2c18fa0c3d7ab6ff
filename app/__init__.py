"""What people call: the HTTP server and the command line."""
