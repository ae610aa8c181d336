"""Tables: read from files or a DataFrame, and encoded as features."""
