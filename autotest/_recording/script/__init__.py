"""The probe, which runs inside each process of a user's script, and the events that it writes.

It may run in another environment than the command does, so it needs only torch and NumPy.
"""
