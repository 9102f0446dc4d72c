"""The front door. Start reading at `pipeline.py`, which shows a request's whole path."""
