"""From what a user names and sets to an order: a job for each file."""
