"""Running the script on a few samples, to find out how its loss can be shared among the ranks."""
