"""What every stage needs: errors, dtypes, the scope in which the package acts, and the record of its changes."""
