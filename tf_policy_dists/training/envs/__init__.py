"""The Environment interface, and its adapters: `single`, `vector` and `games`."""
