"""What learners are given: batches of demos, and replays."""
