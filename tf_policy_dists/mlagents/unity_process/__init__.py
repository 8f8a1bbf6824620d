"""Runs a Unity game in another process, and presents it to the trainer as an environment."""
