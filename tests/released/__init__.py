"""What release 0.1.0 (commit 8948ddd) promised. ``make.py`` says how the files in ``data`` were made."""
