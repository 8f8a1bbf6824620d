"""Keras 3 output layers for reinforcement-learning policies."""
