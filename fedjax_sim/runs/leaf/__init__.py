"""LEAF's preprocess.sh and main.py."""
