"""What a run leaves as data: its outcome, and the decisions that a replay makes again."""
