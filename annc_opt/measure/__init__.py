"""Times models, and finds where their time goes."""
