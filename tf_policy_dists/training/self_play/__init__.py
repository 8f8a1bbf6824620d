"""Self-play: teams and their opponents, past policies, and the results of games."""
