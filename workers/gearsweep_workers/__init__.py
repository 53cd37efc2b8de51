"""Everything that happens to one model. Nothing here knows of Ray or of the driver."""
