"""`make cuda-report`."""
