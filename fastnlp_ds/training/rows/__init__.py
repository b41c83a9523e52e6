"""Running a backbone on this rank's rows, while the code around it sees the whole batch."""
