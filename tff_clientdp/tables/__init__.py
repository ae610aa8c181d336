"""Tables: read from files or a DataFrame, fitted from sums, and encoded as features."""
