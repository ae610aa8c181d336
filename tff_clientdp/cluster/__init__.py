"""Ray: the connection, the workers on its nodes, and the code that is sent to them."""
