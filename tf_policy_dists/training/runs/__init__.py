"""The state of a run: its folder, what each behaviour starts from, and how far that has come."""
