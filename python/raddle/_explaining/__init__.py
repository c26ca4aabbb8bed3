"""What says how a call runs, and why it is slow: plans, pictures of masks, and timings."""
