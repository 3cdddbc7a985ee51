"""The demo: `train` is an ordinary training program, and `__main__` kills and resumes it."""
