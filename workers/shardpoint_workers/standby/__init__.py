"""What holds a standby back while it runs the program ahead of time."""
