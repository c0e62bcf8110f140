"""The parts of `convert_checkpoint.py`."""
