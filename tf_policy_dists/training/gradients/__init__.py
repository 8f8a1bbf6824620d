"""Compiled gradient steps: the weights, one step, the minibatch loop, and how they compile."""
