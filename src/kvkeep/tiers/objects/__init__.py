"""Pools that keep each record as an object: S3, and a folder on a shared file system."""
