"""What a plan spends: its events, the accountants, and the search for a plan within a budget."""
