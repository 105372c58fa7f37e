"""`make bench`. A suite lists subjects, subject.py times each, and report/ makes the tables."""
