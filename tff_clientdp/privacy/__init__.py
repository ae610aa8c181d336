"""What is promised: the plan, clipping rules, sampling and accounting. No TensorFlow."""
