"""The disk tier: record files in one folder, under one cap for all processes."""
