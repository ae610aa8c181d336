"""Tables: read from a file or a DataFrame, and encoded as features."""
