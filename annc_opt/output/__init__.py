"""Where an optimized model goes, and how it gets there without harming other files."""
