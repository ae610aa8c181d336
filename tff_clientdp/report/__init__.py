"""Run records in, tables and figures out. No TensorFlow."""
