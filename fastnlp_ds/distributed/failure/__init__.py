"""Noticing that a rank has failed or stalled, and ending the job."""
