"""What each subject's rewrites save and cost."""
