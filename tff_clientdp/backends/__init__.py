"""What trains a round: the server, the trainer protocol, and the backends behind it."""
