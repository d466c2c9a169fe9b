"""What each way to checkpoint does when the code has changed or the storage fails."""
