"""`tune`: search for the fastest model and settings that meet an objective. `tuner.py` lists the stages."""
