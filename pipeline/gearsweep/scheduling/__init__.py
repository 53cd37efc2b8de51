"""Deals jobs out to this machine's cores and to Ray, and tries lost ones again."""
