"""The way from users' records to rows of tokens."""
