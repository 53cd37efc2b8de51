"""What an output folder holds: its lock, the ledger that resume reads, and the tables."""
