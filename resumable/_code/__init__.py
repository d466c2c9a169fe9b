"""What some code may do, as read from its bytecode."""
