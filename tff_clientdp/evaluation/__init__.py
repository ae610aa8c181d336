"""How good a released model is, by public test data exactly or by held-out clients with noise."""
