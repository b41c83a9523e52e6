"""What a run shows: its start-up lines, its means, its progress, its records and its last lines."""
