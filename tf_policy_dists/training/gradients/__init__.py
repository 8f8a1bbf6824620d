"""Compiled gradient steps: the minibatch loop, its optimizer, and how a function is compiled."""
