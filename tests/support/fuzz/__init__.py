"""Fuzzing the parsers and readers: only an EbmError may come out. `make fuzz` searches, and test_fuzz.py replays."""
