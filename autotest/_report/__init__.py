"""What people read: terminal text, JSON and repro scripts."""
