"""Plain data, histories, `config`, and objects with a state of their own."""
