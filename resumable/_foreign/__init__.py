"""Other tools' checkpoints: reading them, recognising what is in them, and matching that to live entries."""
